"""Learns what a batch holds by running the user's own `training_step` as far as its call of the problem.

That works for any layout of batch, and needs nothing declared twice.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from derand_torch.errors import DerandError
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Entry, scores_of
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem
from derand_torch.solvers.rows import Batch, Rows


class _Call(NamedTuple):
    path: str
    depth: int
    inputs: Inputs
    result: Any


class _Reached(BaseException):
    """Ends a training step at its call of the problem. No `except Exception` of the user's can catch it."""


def find_problem(module: nn.Module) -> Problem:
    found = {id(v): v for part in module.modules() for v in vars(part).values() if isinstance(v, Problem)}
    if len(found) != 1:
        raise DerandError(
            f"{type(module).__name__} holds {len(found)} problems, but needs one. "
            "Set self.problem = dr.Problem(...) and return self.problem(self(x), y, group) from training_step."
        )
    return next(iter(found.values()))


class Recorder:
    """Finds the network that makes the scores, and turns batches into its inputs and their labels."""

    def __init__(self, trainer: L.Trainer, module: L.LightningModule, problem: Problem) -> None:
        self.trainer, self.module, self.problem = trainer, module, problem
        self.path: str | None = None
        self.entry: Entry = None
        self.width = 0
        self._unread: set[str] = set()
        self._takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def batches(self, loader: Any) -> Iterator[Batch]:
        """This process's share of the rows, each once. Training's random numbers are left as they were."""
        device = self.module.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), self._evaluating():
            for index, batch in enumerate(_one_pass(loader, self.trainer)):
                yield self._record(index, batch)

    def state(self) -> dict[str, Tensor]:
        """A copy of the network's weights as they are now."""
        return {name: value.to("cpu", copy=True) for name, value in self._plain().state_dict().items()}

    def network(self, state: dict[str, Tensor]) -> nn.Module:
        network = deepcopy(self._template)
        network.load_state_dict(state)
        return network

    def scores(self, state: dict[str, Tensor], rows: Rows) -> Tensor:
        self._template.load_state_dict(state)
        return rows.each(lambda x, _: scores_of(self._template, x, self.width, self.entry, torch.float32))

    def _plain(self) -> nn.Module:
        network: Any = self.module.get_submodule(self.path or "")
        return network.folded() if hasattr(type(network), "folded") else network

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self.module.modules()}
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(patch.object(self.module, "log", lambda *args, **kwargs: None))
            stack.enter_context(patch.object(self.problem, "_loss", _stop))
            self.module.eval()
            try:
                yield
            finally:
                for part, mode in modes.items():
                    part.training = mode

    def _record(self, index: int, batch: Any) -> Batch:
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.strategy.batch_to_device(self.module._on_before_batch_transfer(batch))
        watched = (
            dict(self.module.named_modules())
            if self.path is None
            else {self.path: self.module.get_submodule(self.path)}
        )
        with _watching(watched) as calls, self.trainer.precision_plugin.train_step_context():
            try:
                self.module.training_step(*((batch, index) if self._takes_index else (batch,)))
            except _Reached as reached:
                scores, labels = reached.args
            else:
                raise DerandError(
                    "training_step never called the problem. Return self.problem(self(x), y, group)."
                )
        if self.path is None:
            call = self._identify(calls, scores)
        else:
            call = next((each for each in calls if _find(scores, each.result)), calls[-1])
        return _without(call.inputs, self._unread), labels

    def _identify(self, calls: list[_Call], scores: Tensor) -> _Call:
        """The innermost module that takes the step's inputs and returns its scores."""
        outer = [call for call in calls if call.depth == 0]
        whole = next((call for call in outer if _find(scores, call.result)), None)
        results = {id(call.result) for call in outer if _is_trained(self.module.get_submodule(call.path))}
        if (
            whole is None
            or not whole.inputs.tensors()
            or any(id(x) in results for x in whole.inputs.tensors())
        ):
            raise DerandError(
                "The problem must get a module's raw output. Put all steps from inputs to scores in forward(), "
                "without a final sigmoid or softmax, and call self.problem(self(x), y, group)."
            )
        same = [id(x) for x in whole.inputs.tensors()]
        call = next(
            call
            for call in calls
            if call is whole
            or (
                _find(scores, call.result)
                and len(same) == 1
                and all(isinstance(x, Tensor) for x in (*call.inputs.args, *whole.inputs.args))
                and [id(x) for x in call.inputs.args] == [id(x) for x in whole.inputs.args] == same
                and not call.inputs.kwargs
            )
        )
        self.path, self.entry, self.width = call.path, _find(scores, call.result)[0], scores.shape[1]
        self._template = deepcopy(self._plain()).float().eval().requires_grad_(False)
        self._unread = self._unread_entries(call.inputs)
        return call

    def _unread_entries(self, inputs: Inputs) -> set[str]:
        """Where the network is handed a whole batch, the entries that it does without, such as the labels."""
        if not (inputs.args and isinstance(inputs.args[0], Mapping)):
            return set()

        def scores(left_out: set[str]) -> Tensor:
            return scores_of(
                self._template, _without(inputs, left_out), self.width, self.entry, torch.float32
            )

        unread: set[str] = set()
        expected = scores(unread)
        for name in inputs.args[0]:
            try:
                if torch.allclose(scores(unread | {name}), expected, rtol=0, atol=0, equal_nan=True):
                    unread.add(name)
            except (KeyError, TypeError, ValueError, AttributeError, IndexError):
                continue
        return unread


def _stop(scores: Tensor, labels: Labels, loss: Tensor | None) -> NoReturn:
    raise _Reached(scores, labels)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _without(inputs: Inputs, names: set[str]) -> Inputs:
    if not names:
        return inputs
    first, *rest = inputs.args
    return Inputs(({name: value for name, value in first.items() if name not in names}, *rest), inputs.kwargs)


def _find(scores: Tensor, result: Any) -> list[Entry]:
    """Where in a module's result the scores are: `[None]` if they are all of it, `[]` if nowhere."""
    entries: Iterable[tuple[Any, Any]] = [(None, result)]
    if isinstance(result, Mapping | tuple | list):
        entries = result.items() if isinstance(result, Mapping) else enumerate(result)
    return [
        entry
        for entry, value in entries
        if isinstance(value, Tensor)
        and value.numel() == scores.numel()
        and torch.allclose(value.reshape(scores.shape).to(scores), scores, rtol=0, atol=0, equal_nan=True)
    ]


@contextmanager
def _watching(modules: Mapping[str, nn.Module]) -> Iterator[list[_Call]]:
    """List the modules' calls in the order in which they end. Hooks would miss `self.forward(x)`."""
    calls: list[_Call] = []
    running: list[str] = []

    def watcher(path: str, forward: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            running.append(path)
            result = forward(*args, **kwargs)
            running.pop()
            calls.append(_Call(path, len(running), Inputs(args, kwargs), result))
            return result

        return watched

    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(patch.object(module, "forward", watcher(path, module.forward)))
        yield calls


def _one_pass(loader: Any, trainer: L.Trainer) -> Iterable[Any]:
    """The loader's rows in a fixed order, without the ones that samplers drop or repeat to even out batches."""
    if hasattr(loader, "one_pass"):
        return loader.one_pass()
    sampler = getattr(loader, "sampler", None)
    plain = type(sampler) in (RandomSampler, SequentialSampler, DistributedSampler)
    if (
        type(loader) is not DataLoader
        or not plain
        or (loader.batch_size is None and loader.batch_sampler is not None)
    ):
        return loader
    # Without Lightning's own sharding, a plain loader holds rows that the user has shared out already.
    shared = isinstance(sampler, DistributedSampler) or trainer._accelerator_connector.use_distributed_sampler
    rows = range(len(loader.dataset))  # type: ignore[arg-type]
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=rows[trainer.global_rank :: trainer.world_size] if shared else rows,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
