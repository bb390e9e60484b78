"""Learns what a batch holds by running the user's own `training_step` as far as its call of the problem.

That works for any layout of batch, and needs nothing declared twice. Rows that are not trained on get their
inputs from their own step, which is run only as far as its call of the network, and so records nothing.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from derand_torch.errors import DerandError
from derand_torch.fitting.networks.locating import Usage, check_by_row, check_raw, form_of
from derand_torch.fitting.networks.module_calls import Call, replaced, same_values, watching
from derand_torch.fitting.networks.network import Network
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.running import LARGE, weight_count
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, intercept, output_of
from derand_torch.solvers.rows import Batch
from derand_torch.training.passes import Pass

_OWN_STEPS = {RunningStage.VALIDATING: "validation_step", RunningStage.TESTING: "test_step"}


class _Reached(BaseException):
    """Ends a step at the call that was waited for. No `except Exception` of the user's can catch it."""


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

    def batches(self, source: Pass, as_served: bool = False) -> Iterator[Batch]:
        step = _OWN_STEPS.get(source.stage)
        has_step = step is not None and is_overridden(step, self.module, L.LightningModule)
        with _evaluating(self.module), closing(source.batches(as_served)) as batches:
            for index, batch in enumerate(batches):
                own = self._inputs_in(step, (_copy(batch), index, source.number)) if has_step else None
                has_step = own is not None
                columns = _tensors_in(batch) if has_step else []
                inputs, labels = self.record(index, batch)
                if own is not None and _are_same_rows(own, inputs, labels.y, columns):
                    inputs = _beside(own, labels)
                yield inputs, labels

    def record(self, index: int, batch: Any) -> Batch:
        if self.usage is None:
            self.usage = self._learn(index, batch)
        usage = self.usage
        live = self.module.get_submodule(usage.path)
        is_costly = weight_count(live) > LARGE or not all(each.requires_grad for each in live.parameters())
        if is_costly:  # only what the network is given matters here, so it sees just the first rows
            with torch.no_grad(), replaced(live, "forward", partial(_on_first_rows, live.forward)):
                calls, scores, labels = self._run(index, _copy(batch), {usage.path: live})
        if not is_costly or len(calls) > 1:
            with torch.no_grad():
                calls, scores, labels = self._run(index, batch, {usage.path: live})
        for call in calls:
            if len(calls) == 1 or same_values(call.results[usage.entry][0], scores):
                return _beside(usage.inputs_of(call), labels), labels
        raise DerandError("The scores of every batch must come from one network. Choose inside forward().")

    def _inputs_in(self, step: Any, arguments: tuple[Any, ...]) -> Inputs | None:
        """What this step first hands the network, if it gets that far."""
        assert self.usage is not None

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise _Reached(Call("", 0, Inputs(args, kwargs), {}))

        try:
            live = self.module.get_submodule(self.usage.path)
            with torch.no_grad(), self._aside(), replaced(live, "forward", stop):
                _call(getattr(self.module, step), arguments)
        except _Reached as reached:
            return self.usage.inputs_of(reached.args[0])
        except Exception:  # it may need what its own loop sets up, and that loop reports any real fault
            pass
        return None

    def _learn(self, index: int, batch: Any) -> Usage:
        with torch.enable_grad():
            calls, scores, labels = self._run(index, _copy(batch), dict(self.module.named_modules()))
        with torch.no_grad():
            self._run(index, _copy(batch), {})  # a module that holds part of a graph cannot be copied
        network = self.network = Network(self.module, calls, scores, labels.y)
        self.batch_rows = len(labels)
        call = next(call for call in calls if call.path == network.usage.path)
        probe = network.usage.inputs_of(call)[:64][network.probe_rows]
        check_raw(lambda: network.scores(probe), output_of(self.problem, network.width))
        check_by_row(network.scores, probe[:8])
        return replace(network.usage, batch=form_of(batch))

    def _run(
        self, index: int, batch: Any, watched: Mapping[str, nn.Module]
    ) -> tuple[list[Call], Tensor, Labels]:
        with self._aside(), _stopping_at(self.problem), watching(watched) as calls:
            try:
                _call(self.module.training_step, (batch, index))
            except _Reached as reached:
                scores, labels = reached.args
                return calls, scores, labels
        raise DerandError(
            f"training_step never called the problem on batch {index}. Return self.problem(self(x), y, "
            "group). To skip a batch or warm up on another loss, call it first and then leave it unused."
        )

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Around a step that is no part of the Trainer's loop."""
        with (
            replaced(self.module, "log", lambda *args, **kwargs: None),
            _rounding_late(self.trainer, self.module),
            torch.compiler.set_stance("force_eager"),
            self.trainer.precision_plugin.forward_context(),
        ):
            yield


def _call(step: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """A step need not take the batch's index, and gets its loader's only if there are several."""
    given = arguments[:1] + tuple(number for number in arguments[1:] if number is not None)
    step(*given[: len(inspect.signature(step).parameters)])


def _beside(inputs: Inputs, labels: Labels) -> Inputs:
    return inputs.map(lambda x: x.detach().to(labels.y.device))


def _copy(batch: Any) -> Any:
    """For a step that is not the last to read the batch, and may change it in place."""
    return apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True)


def _tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(batch, Tensor, found.append, allow_frozen=True)
    return found


def _are_same_rows(own: Inputs, inputs: Inputs, y: Tensor, columns: list[Tensor]) -> bool:
    """Whether another step's `own` inputs can stand for the `inputs` and go with the `y` of `training_step`.

    They can if both make the same call, and `y` is one of the batch's `columns`, so not in another order.
    """
    own_form, form = (repr(each.map(lambda x: (len(x), x.ndim))) for each in (own, inputs))
    return own_form == form and any(same_values(column.to(y.device), y) for column in columns)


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
    plugin: Any = trainer.precision_plugin

    def rounding(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = HalfPrecision.convert_input(plugin, (args, kwargs))  # a Predictor shadows its own
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for part in module.modules() if isinstance(plugin, HalfPrecision) else ():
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
