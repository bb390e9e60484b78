"""Learns what a batch holds by running the user's own `training_step` as far as its call of the problem.

That works for any layout of batch, and needs nothing declared twice.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from derand_torch.errors import DerandError
from derand_torch.fitting.networks.locating import Usage, check_raw, form_of
from derand_torch.fitting.networks.module_calls import Call, replaced, same_values, watching
from derand_torch.fitting.networks.network import Network
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.running import LARGE, weight_count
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
    """Turns batches into the network's inputs and their labels, on the device that counts them.

    Until the network's `usage` is known, the first batch tells it, and leaves the `network`.
    """

    network: Network
    batch_rows: int

    def __init__(self, trainer: L.Trainer, module: L.LightningModule, usage: Usage | None = None) -> None:
        self.trainer = trainer
        self.module = module
        self.problem = find_problem(module)
        self.usage = usage
        self._takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def batches(self, batches: Iterable[Any]) -> Iterator[Batch]:
        """Of a loader's batches. Training's random numbers are left as they were."""
        device = self.module.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), _evaluating(self.module):
            for index, batch in enumerate(batches):
                yield self.record(index, on_device(self.trainer, batch))

    def record(self, index: int, batch: Any) -> Batch:
        if self.usage is None:
            self.usage = self._learn(index, batch)
        usage = self.usage
        live = self.module.get_submodule(usage.path)
        is_costly = weight_count(live) > LARGE or not all(each.requires_grad for each in live.parameters())
        # Only what the network is given matters here, so a costly one sees just the first rows.
        forward = partial(_on_first_rows, live.forward) if is_costly else live.forward
        with torch.no_grad():
            with replaced(live, "forward", forward):
                calls, scores, labels = self._run(index, batch, {usage.path: live})
            if is_costly and len(calls) > 1:
                calls, scores, labels = self._run(index, batch, {usage.path: live})
        for call in calls:
            if len(calls) == 1 or same_values(call.results[usage.entry][0], scores):
                return usage.inputs_of(call).map(lambda x: x.detach().to(labels.y.device)), labels
        raise DerandError("The scores of every batch must come from one network. Choose inside forward().")

    def _learn(self, index: int, batch: Any) -> Usage:
        with torch.enable_grad():
            calls, scores, labels = self._run(index, batch, dict(self.module.named_modules()))
        with torch.no_grad():
            self._run(index, batch, {})  # a module that still holds part of a graph cannot be copied
        network = self.network = Network(self.module, calls, scores, labels.y)
        self.batch_rows = len(labels)
        call = next(call for call in calls if call.path == network.usage.path)
        probe = network.usage.inputs_of(call)[:64][network.probe_rows]
        check_raw(lambda: network.scores(probe), output_of(self.problem, network.width))
        return replace(network.usage, batch=form_of(batch))

    def _run(
        self, index: int, batch: Any, watched: Mapping[str, nn.Module]
    ) -> tuple[list[Call], Tensor, Labels]:
        with (
            replaced(self.module, "log", lambda *args, **kwargs: None),
            _stopping_at(self.problem),
            _rounding_late(self.trainer, self.module),
            watching(watched) as calls,
            torch.compiler.set_stance("force_eager"),
            self.trainer.precision_plugin.train_step_context(),
        ):
            try:
                self.module.training_step(*((batch, index) if self._takes_index else (batch,)))
            except _Reached as reached:
                scores, labels = reached.args
                return calls, scores, labels
        raise DerandError("training_step never called the problem. Return self.problem(self(x), y, group).")


def on_device(trainer: L.Trainer, batch: Any) -> Any:
    """A batch as `training_step` gets it, but not rounded to half precision."""
    hooks = getattr(trainer, "datamodule", None)
    if hooks is None or not is_overridden("on_before_batch_transfer", hooks):
        hooks = trainer.lightning_module
    if not isinstance(trainer.precision_plugin, HalfPrecision):
        batch = trainer.precision_plugin.convert_input(batch)
    batch = hooks.on_before_batch_transfer(batch, 0)
    return trainer.strategy.batch_to_device(batch, trainer.lightning_module.device)


def _on_first_rows(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    inputs = Inputs(args, kwargs)
    rows = max(len(tensor) for tensor in inputs.tensors())
    few = inputs[:2]  # one row would lose its axis to a squeeze()

    def repeated(result: Tensor) -> Tensor:
        is_by_row = result.shape[:1] == (min(2, rows),)
        return result[torch.zeros(rows, dtype=torch.long, device=result.device)] if is_by_row else result

    return tree_map_only(Tensor, repeated, forward(*few.args, **few.kwargs))


@contextmanager
def _rounding_late(trainer: L.Trainer, module: nn.Module) -> Iterator[None]:
    """Modules in half precision round their own inputs, so that the real ones are recorded."""

    def rounding(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = trainer.precision_plugin.convert_input((args, kwargs))
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for part in module.modules() if isinstance(trainer.precision_plugin, HalfPrecision) else ():
            stack.enter_context(replaced(part, "forward", partial(rounding, part.forward)))
        yield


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
