"""Finds, in the user's module, the network that turns a row's inputs into its scores."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.networks.module_calls import Call, same_values
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.output import Output
from derand_torch.kernels.running import Entry

_REARRANGES = re.compile("View|Reshape|Squeeze|Unsqueeze|Select|Slice|ToCopy|Clone|Alias")
_ROUNDING = 1e-3  # of the largest score; far more than another batch moves it in float32
_NOT_RAW = (
    "The problem must get a module's raw output. Put all steps from inputs to scores in forward(), "
    "without a final sigmoid or softmax, and call self.problem(self(x), y, group)."
)


@dataclass(frozen=True)
class Usage:
    """`path` is a network's place in the user's module, and `entry` the place of the scores in its result.

    `unread` names the keywords and dict entries that it is handed, but that its scores do not depend on.
    `batch` is the `form_of` the training batches.
    """

    path: str = ""
    entry: Entry = None
    unread: tuple[str, ...] = ()
    batch: list[str] | int | None = None

    def inputs_of(self, call: Call) -> Inputs:
        return _without(call.inputs, self.unread)


def form_of(batch: Any) -> list[str] | int | None:
    """A dict's keys, or a list's length."""
    if isinstance(batch, Mapping):
        return sorted(map(str, batch))
    return len(batch) if isinstance(batch, tuple | list) else None


def unread_entries(scores: Callable[[Inputs], Tensor], inputs: Inputs) -> tuple[str, ...]:
    named = {**inputs.kwargs, **(inputs.args[0] if leads_with_dict(inputs) else {})}
    if not named:
        return ()
    expected = scores(inputs)
    unread: list[str] = []

    def scores_alike(other: Inputs) -> bool:
        try:
            return same_values(scores(other), expected)
        except Exception:  # the user's forward may object in any way
            return False

    for name, value in named.items():
        # A mask of all ones can be left out of this batch, but not of the next, so it is also changed.
        changed = (value == 0).to(value.dtype) if isinstance(value, Tensor) else value
        if scores_alike(_without(inputs, [*unread, name])) and scores_alike(_with(inputs, name, changed)):
            unread.append(name)
    return tuple(unread)


def check_raw(scores_fn: Callable[[], Tensor], output: Output) -> None:
    """Refuse a classifier that ends in a sigmoid or softmax: all of its scores would be above zero."""
    with _Probabilities() as seen:
        scores = scores_fn().float()
    squashed = scores.any() and any(torch.isin(scores, each.float()).all() for each in seen.results)
    if squashed and output.kind != "regression":
        raise DerandError(
            "The network ends in a sigmoid or softmax, but its scores are read as logits. "
            "Remove that last step, and use a loss that takes logits."
        )


def check_by_row(scores_fn: Callable[[Inputs], Tensor], probe: Inputs) -> None:
    """Warn of a network in evaluation mode whose scores depend on more than their own row."""
    scores = scores_fn(probe)

    def differs(other: Tensor) -> bool:
        return bool(((other - scores[: len(other)]).abs() > _ROUNDING * scores.abs().max()).any())

    if differs(scores_fn(probe)):
        message = (
            "The network is random in evaluation mode, so the final model will not be deterministic. Draw "
            "only while self.training, as in F.dropout(x, p, self.training)."
        )
    elif probe.rows >= 4 and differs(scores_fn(probe[: probe.rows // 2])):  # one row may lose its axis
        message = (
            "A row's scores depend on the other rows of its batch in evaluation mode, and so will its "
            "decision. Normalise with fixed or running statistics, and attend only within a row."
        )
    else:
        return
    warnings.warn(message, DerandWarning, stacklevel=2)


class _Probabilities(TorchFunctionMode):
    """Keeps the latest result of a sigmoid or a softmax."""

    def __init__(self) -> None:
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if re.fullmatch("(special_|hard)?(sigmoid_?|softmax|expit)", getattr(func, "__name__", "")):
            self.results = [result]
        return result


def locate(calls: list[Call], scores: Tensor) -> tuple[Call, Entry]:
    """The call of the innermost module that takes a step's inputs and returns its scores.

    It goes by the graph as well as by value: a temperature of 1 or a branch of zeros changes no score yet.
    """
    nodes = list(_rearranged(scores))
    found = [
        (call, entry)
        for call in calls
        for entry, (result, node) in call.results.items()
        if node in nodes and same_values(result, scores)
    ]
    whole = next((call for call, _ in found if call.depth == 0), None)
    given = [] if whole is None else whole.inputs.tensors()
    if whole is None or not given or any(_is_learnt(tensor) for tensor in given):
        raise DerandError(_NOT_RAW)

    def takes_the_same(inner: Inputs, outer: Inputs) -> bool:
        lone = len(inner.args) == len(outer.args) == 1 and not inner.kwargs and not outer.kwargs
        return lone and isinstance(inner.args[0], Tensor) and inner.args[0] is outer.args[0]

    return next(pair for pair in found if pair[0] is whole or takes_the_same(pair[0].inputs, whole.inputs))


def _rearranged(tensor: Tensor) -> Iterator[Any]:
    """The tensor's node, and those of the tensors that it is only a reshaping or cast of."""
    node: Any = tensor.grad_fn
    yield node
    while node is not None and _REARRANGES.search(node.name()):
        node = node.next_functions[0][0]
        yield node


def _is_learnt(tensor: Tensor) -> bool:
    """Whether any parameter went into it."""
    pending = [tensor.grad_fn]
    seen = set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False


def check_inputs(inputs: Inputs, y: Tensor) -> None:
    for tensor in inputs.tensors():
        if len(tensor) != len(y):
            raise DerandError(
                f"The network takes a tensor of shape {list(tensor.shape)} for a batch of {len(y)} rows. "
                "Put the rows on the first axis of every input, and make other tensors inside forward()."
            )
        is_copy = tensor.device != y.device and same_values(tensor, y)
        if is_copy or (tensor.data_ptr(), tensor.numel()) == (y.data_ptr(), y.numel()):
            raise DerandError("The network needs y, which new rows will not have. Pass it only the inputs.")


def leads_with_dict(inputs: Inputs) -> bool:
    return bool(inputs.args) and isinstance(inputs.args[0], Mapping)


def _edited(inputs: Inputs, edit: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Inputs:
    args = (edit(inputs.args[0]), *inputs.args[1:]) if leads_with_dict(inputs) else inputs.args
    return Inputs(args, edit(inputs.kwargs))


def _without(inputs: Inputs, names: Collection[str]) -> Inputs:
    return _edited(inputs, lambda named: {k: v for k, v in named.items() if k not in names})


def _with(inputs: Inputs, name: str, value: Any) -> Inputs:
    return _edited(inputs, lambda named: {k: value if k == name else v for k, v in named.items()})
