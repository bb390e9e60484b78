"""Learns how a network is called: its arguments' names, and what in them is padding.

Padding is whatever can be appended to a row without changing its scores. So no name needs to be known.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from derand_torch.fitting.networks.module_calls import watching
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.layout import Layout, Padding, by_place, with_tensors

_ROWS = 4
_KEPT = 16  # columns of each row that are tried, which leaves room to append some
_APPENDED = 3
_NEGLIGIBLE = 0.05  # of what appending real tokens does to the scores

Tensors = dict[str, Tensor]
Scores = Callable[[Tensors], Tensor]


def layout_of(
    network: nn.Module, scores: Callable[[Inputs], Tensor], inputs: Inputs, ignored: Collection[str] = ()
) -> Layout | None:
    """None where every form of the call reads alike anyway. `inputs` are the longest rows."""
    names = _names(network) or _inner_names(network, scores, inputs[:1])
    tensors = by_place(inputs, names)
    first_rows = inputs[:_ROWS]
    paddings = list(_paddings(tensors, lambda changed: scores(with_tensors(first_rows, changed))))
    companions = {place for padding in paddings for place in padding["places"][1:]}
    shapes = {place: list(each.shape[1:]) for place, each in tensors.items() if place not in companions}
    passed = [name for name in names if name in inputs.kwargs or names.index(name) < len(inputs.args)]
    order_matters = passed != sorted(passed) or bool(inputs.args and inputs.kwargs)
    has_tokens = len(tensors) > 1 and any(_may_be_tokens(each) for each in tensors.values())
    has_one_form = not passed or len(inputs.args) > 0 or bool(_names(network))
    if paddings or ignored or order_matters or has_tokens or not has_one_form:
        return Layout(names, len(inputs.args), sorted(ignored), shapes, paddings)
    return None


def _names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def _inner_names(network: nn.Module, scores: Callable[[Inputs], Tensor], inputs: Inputs) -> list[str]:
    """For a `forward(*args, **kwargs)`, the names of the outermost module that it hands them on to."""
    with watching(dict(network.named_modules())) as calls:
        scores(inputs)
    whole, *inner = sorted(calls, key=lambda call: call.depth)
    given = list(map(id, whole.inputs.tensors()))
    for call in inner:
        alike = list(map(id, call.inputs.tensors())) == given and len(call.inputs.args) == len(inputs.args)
        if alike and (names := _names(network.get_submodule(call.path))):
            return names
    return []


def _paddings(tensors: Tensors, scores: Scores) -> Iterator[Padding]:
    for length in sorted({each.shape[1] for each in tensors.values() if each.ndim > 1} - {1}):
        alike = {place: each for place, each in tensors.items() if each.shape[1:2] == (length,)}
        whole = {place: each for place, each in alike.items() if _is_binary(each) or _may_be_tokens(each)}
        found = _Trial(tensors, whole, scores).paddings()  # first, as features may be as many by chance
        if not found and len(whole) < len(alike):
            found = _Trial(tensors, alike, scores).paddings()
        yield from found


class _Trial:
    """Appends columns to the `sequences`, which are those of the `tensors` that have one length."""

    def __init__(self, tensors: Tensors, sequences: Tensors, scores: Scores) -> None:
        self.probe = {place: each[:_ROWS] for place, each in tensors.items()}
        self.sequences = sequences
        self.scores = scores
        self.binary = [place for place, each in sequences.items() if _is_binary(each)]
        self.contents = [place for place in sequences if place not in self.binary]

    def paddings(self) -> list[Padding]:
        """The first of a padding's places holds its content, and the others only accompany that."""
        if not self.contents:
            return []
        masks = [found for place in self.binary if (found := self._marking(place, (0, 1)))]
        tokens = self.sequences[self.contents[0]]
        if not masks and _may_be_tokens(tokens):
            ends = tokens[:, [-1, 0]].cpu().mode(0).values.tolist()
            found = self._marking(self.contents[0], list(dict.fromkeys([*ends, 0, 1])))
            masks = [found] if found else []
        paddings = masks[: len(self.contents)]
        for padding, content in zip(paddings, self.contents, strict=False):
            padding["places"] = list(dict.fromkeys([content, padding["marker"]]))
        taken = {place for padding in paddings for place in padding["places"]}
        for padding in paddings[-1:]:
            padding["places"] += [place for place in self.sequences if place not in taken]
        return paddings

    def _marking(self, marker: str, values: Collection[int]) -> Padding | None:
        for value in values:
            is_padding = self.sequences[marker] == value
            left = bool(is_padding[:, 0].any() and not is_padding[:, -1].any())
            padding = Padding(places=[], marker=marker, value=value, left=left)
            if not is_padding.all() and self._is_ignored(padding, is_padding):
                return padding
        return None

    def _is_ignored(self, padding: Padding, is_padding: Tensor) -> bool:
        marker = padding["marker"]
        value = padding["value"]
        blank = dict.fromkeys(self.binary, value if marker in self.binary else 0)
        real = self._entries(~is_padding) | blank | {marker: self._entries(~is_padding)[marker]}
        padded = self._entries(is_padding if is_padding.any() else ~is_padding) | blank | {marker: value}
        try:
            plain = self._scores_with({}, padding["left"])
            noise = (self._scores_with(padded, padding["left"]) - plain).abs().max()
            effect = (self._scores_with(real, padding["left"]) - plain).abs().max()
        except Exception:  # a network that takes one length only may object in any way
            return False
        return bool(noise < _NEGLIGIBLE * effect)

    def _entries(self, marked: Tensor) -> dict[str, Tensor | int]:
        """What each sequence holds at one of the marked positions."""
        positions = marked.nonzero()
        row, column = positions[len(positions) // 2].tolist()
        return {place: each[row, column] for place, each in self.sequences.items()}

    def _scores_with(self, appended: Mapping[str, Tensor | int], left: bool) -> Tensor:
        changed = dict(self.probe)
        for place in self.sequences:
            whole = changed[place]
            kept = min(_KEPT, max(whole.shape[1] - _APPENDED, math.ceil(whole.shape[1] / 2)))
            parts = [whole[:, -kept:] if left else whole[:, :kept]]
            if appended:
                more = torch.empty_like(whole[:, kept : kept + _APPENDED])
                more[:] = appended[place]
                parts.insert(0 if left else 1, more)
            changed[place] = torch.cat(parts, dim=1)
        return self.scores(changed)


def _is_binary(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and bool(((tensor == 0) | (tensor == 1)).all())


def _may_be_tokens(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point()
