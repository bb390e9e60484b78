"""Learns what a batch holds by running the user's own `training_step` as far as its call of the problem.

That works for any layout of batch, and needs nothing declared twice.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from derand_torch.errors import DerandError
from derand_torch.fitting.network import Network, check_raw
from derand_torch.fitting.watching import Call, replaced, same_values, watching
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, intercept, output_of
from derand_torch.solvers.rows import Batch


class _Reached(BaseException):
    """Ends a training step at its call of the problem. No `except Exception` of the user's can catch it."""


def find_problem(module: nn.Module) -> Problem:
    parts = (part for part in module.modules() if not isinstance(part, Metric))
    found = {id(v): v for part in parts for v in vars(part).values() if isinstance(v, Problem)}
    if len(found) != 1:
        raise DerandError(
            f"{type(module).__name__} holds {len(found)} problems, but needs one. Set self.problem = "
            "dr.Problem(...) and return self.problem(self(x), y, group) from training_step."
        )
    return next(iter(found.values()))


class Recorder:
    """Turns batches into the network's inputs and their labels. The first batch tells what `network` is."""

    network: Network

    def __init__(self, trainer: L.Trainer, module: L.LightningModule, problem: Problem) -> None:
        self.trainer = trainer
        self.module = module
        self.problem = problem
        self._takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def batches(self, one_pass: Callable[[L.Trainer], Iterable[Any]]) -> Iterator[Batch]:
        """This process's share of the rows. Training's random numbers are left as they were."""
        device = self.module.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), _evaluating(self.module):
            for index, batch in enumerate(one_pass(self.trainer)):
                batch = on_device(self.trainer, batch)
                yield self._record(index, batch) if hasattr(self, "network") else self._learn(index, batch)

    def _learn(self, index: int, batch: Any) -> Batch:
        with torch.enable_grad():
            calls, scores, labels = self._run(index, batch, dict(self.module.named_modules()))
        with torch.no_grad():
            self._run(index, batch, {})  # a module that still holds part of a graph cannot be copied
        self.network = Network(self.module, calls, scores, labels.y)
        inputs = self._inputs([call for call in calls if call.path == self.network.path], scores)
        check_raw(lambda: self.network.scores(inputs[:64]), output_of(self.problem, self.network.width))
        return inputs.map(Tensor.detach), labels

    def _record(self, index: int, batch: Any) -> Batch:
        with torch.no_grad():
            calls, scores, labels = self._run(index, batch, {self.network.path: self.network.live})
        return self._inputs(calls, scores), labels

    def _inputs(self, calls: list[Call], scores: Tensor) -> Inputs:
        for call in calls:
            if len(calls) == 1 or same_values(call.results[self.network.entry][0], scores):
                return self.network.inputs_of(call)
        raise DerandError("The scores of every batch must come from one network. Choose inside forward().")

    def _run(
        self, index: int, batch: Any, watched: Mapping[str, nn.Module]
    ) -> tuple[list[Call], Tensor, Labels]:
        with (
            replaced(self.module, "log", lambda *args, **kwargs: None),
            _stopping_at(self.problem),
            watching(watched) as calls,
            self.trainer.precision_plugin.train_step_context(),
        ):
            try:
                self.module.training_step(*((batch, index) if self._takes_index else (batch,)))
            except _Reached as reached:
                scores, labels = reached.args
                return calls, scores, labels
        raise DerandError("training_step never called the problem. Return self.problem(self(x), y, group).")


def on_device(trainer: L.Trainer, batch: Any) -> Any:
    """A batch as `training_step` gets it."""
    hooks = getattr(trainer, "datamodule", None)
    if hooks is None or not is_overridden("on_before_batch_transfer", hooks):
        hooks = trainer.lightning_module
    batch = hooks.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch, trainer.lightning_module.device)


@contextmanager
def _stopping_at(problem: Problem) -> Iterator[None]:
    def stop(scores: Tensor, labels: Labels, own_loss: Tensor | None) -> NoReturn:
        raise _Reached(scores, labels)

    earlier = intercept(problem, stop)
    try:
        yield
    finally:
        intercept(problem, earlier)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
