"""Finds, in the user's module, the network that turns a row's inputs into its scores."""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from derand_torch.errors import DerandError
from derand_torch.fitting.watching import Call, same_values
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.network_bank import Entry, scores_of
from derand_torch.kernels.output import Output

_REARRANGES = re.compile("View|Reshape|Squeeze|Unsqueeze|Select|Slice|ToCopy|Clone|Alias")
_NOT_RAW = (
    "The problem must get a module's raw output. Put all steps from inputs to scores in forward(), "
    "without a final sigmoid or softmax, and call self.problem(self(x), y, group)."
)


class Network:
    """The innermost module that takes a step's inputs and returns its scores, and a copy to try weights on.

    `path` is its place in the user's module, and `entry` the place of the scores in its result.
    """

    def __init__(self, module: nn.Module, calls: list[Call], scores: Tensor, y: Tensor) -> None:
        call, self.entry = _locate(calls, scores)
        self.path = call.path
        self.width = scores.shape[1]
        self.live = module.get_submodule(self.path)
        self._copy = deepcopy(self._plain()).float().eval().requires_grad_(False)
        self._unread = self._unread_entries(call.inputs)
        _check_inputs(self.inputs_of(call), y)

    def inputs_of(self, call: Call) -> Inputs:
        return _without(call.inputs, self._unread)

    def state(self) -> dict[str, Tensor]:
        """A copy of the weights as they are now."""
        return {name: value.to("cpu", copy=True) for name, value in self._plain().state_dict().items()}

    def frozen(self, state: dict[str, Tensor]) -> nn.Module:
        return deepcopy(self.load(state)._copy)

    def load(self, state: dict[str, Tensor]) -> "Network":
        self._copy.load_state_dict(state)
        return self

    def scores(self, inputs: Inputs) -> Tensor:
        return scores_of(self._copy, inputs, self.width, self.entry, torch.float32)

    def _plain(self) -> nn.Module:
        live: Any = self.live
        return live.folded() if hasattr(type(live), "folded") else live

    def _unread_entries(self, inputs: Inputs) -> set[str]:
        """Where the network is handed a whole batch, the entries that its scores do not depend on."""
        named = {**inputs.kwargs, **(inputs.args[0] if _leads_with_dict(inputs) else {})}
        if not named:
            return set()
        expected = self.scores(inputs)
        unread = set[str]()

        def scores_alike(other: Inputs) -> bool:
            try:
                return same_values(self.scores(other), expected)
            except Exception:  # the user's forward may object in any way
                return False

        for name, value in named.items():
            # A mask of all ones can be left out of this batch, but not of the next, so it is also changed.
            changed = (value == 0).to(value.dtype) if isinstance(value, Tensor) else value
            if scores_alike(_without(inputs, unread | {name})) and scores_alike(_with(inputs, name, changed)):
                unread.add(name)
        return unread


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


class _Probabilities(TorchFunctionMode):
    """Keeps the latest result of a sigmoid or a softmax."""

    def __init__(self) -> None:
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if re.fullmatch("(special_|hard)?(sigmoid_?|softmax|expit)", getattr(func, "__name__", "")):
            self.results = [result]
        return result


def _locate(calls: list[Call], scores: Tensor) -> tuple[Call, Entry]:
    """Goes by the graph as well as by value: a temperature of 1 or a branch of zeros changes no score yet."""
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


def _check_inputs(inputs: Inputs, y: Tensor) -> None:
    for tensor in inputs.tensors():
        if len(tensor) != len(y):
            raise DerandError(
                f"The network takes a tensor of shape {list(tensor.shape)} for a batch of {len(y)} rows. "
                "Put the rows on the first axis of every input, and make other tensors inside forward()."
            )
        if (tensor.data_ptr(), tensor.numel()) == (y.data_ptr(), y.numel()):
            raise DerandError("The network needs y, which new rows will not have. Pass it only the inputs.")


def _leads_with_dict(inputs: Inputs) -> bool:
    return bool(inputs.args) and isinstance(inputs.args[0], Mapping)


def _edited(inputs: Inputs, edit: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Inputs:
    args = (edit(inputs.args[0]), *inputs.args[1:]) if _leads_with_dict(inputs) else inputs.args
    return Inputs(args, edit(inputs.kwargs))


def _without(inputs: Inputs, names: set[str]) -> Inputs:
    return _edited(inputs, lambda named: {k: v for k, v in named.items() if k not in names})


def _with(inputs: Inputs, name: str, value: Any) -> Inputs:
    return _edited(inputs, lambda named: {k: value if k == name else v for k, v in named.items()})
