"""Brings every way to pass and pad an example to one form, so that it gets one answer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypedDict

import torch
from torch import Tensor

from derand_torch.kernels.inputs import Inputs, as_matrix
from derand_torch.kernels.saved_module import SavedModule


class Padding(TypedDict):
    """The tensors at `places` are sequences of one length. They are padding where `marker` holds `value`."""

    places: list[str]
    marker: str  # a mask, or the tokens themselves
    value: int
    left: bool  # the side on which training padded


class Layout(SavedModule, tag="layout"):
    """How the network was called in training.

    `names` are its parameters, of which the first `positional` were passed by position. `ignored` are the
    keywords that its scores do not depend on. `shapes` lists the tensors that tell examples apart, by their
    place, each with the shape of the longest row seen.
    """

    names: list[str]
    positional: int
    ignored: list[str]
    shapes: dict[str, list[int]]
    paddings: list[Padding]

    def __init__(
        self,
        names: list[str],
        positional: int,
        ignored: list[str],
        shapes: dict[str, list[int]],
        paddings: list[Padding],
    ) -> None:
        super().__init__(
            names=names, positional=positional, ignored=ignored, shapes=shapes, paddings=paddings
        )

    @property
    def format_version(self) -> int:
        return 2

    def bound(self, inputs: Inputs) -> Inputs:
        """The same call, with each argument passed as it was in training."""
        kwargs = {name: value for name, value in inputs.kwargs.items() if name not in self.ignored}
        if len(inputs.args) > len(self.names):
            return replace(inputs, kwargs=kwargs)
        kwargs = dict(**dict(zip(self.names, inputs.args, strict=False)), **kwargs)
        leading = list(takewhile(kwargs.__contains__, self.names[: self.positional]))
        return replace(inputs, args=tuple(map(kwargs.pop, leading)), kwargs=kwargs)

    def aligned(self, inputs: Inputs) -> Inputs:
        """With the padding on the side that the network is used to."""
        tensors = by_place(inputs, self.names)
        for padding in self.paddings:
            tensors |= _rolled(tensors, padding, padding["left"])
        return with_tensors(inputs, tensors)

    def identity(self, inputs: Inputs) -> Inputs:
        """What is hashed and projected: tensors of fixed widths, in a fixed order, with padding as zeros."""
        tensors = by_place(inputs, self.names)
        for padding in self.paddings:
            if rolled := _rolled(tensors, padding, left=False):
                is_real = rolled[padding["marker"]] != padding["value"]
                tensors |= {place: _blanked(each, is_real) for place, each in rolled.items()}
        absent = torch.zeros_like(as_matrix(inputs.tensors()[0])[:, :1])
        fitted = (_fitted(tensors.get(place, absent), shape) for place, shape in self.shapes.items())
        return replace(inputs, args=tuple(fitted), kwargs={})


def by_place(inputs: Inputs, names: Sequence[str]) -> dict[str, Tensor]:
    """The tensors of a call by their argument's name, followed by their keys within it.

    >>> list(by_place(Inputs(({"ids": torch.ones(1)},), {"mask": torch.ones(1)}), ["batch"]))
    ['batch/ids', 'mask']
    """
    labels = [*names, *map(str, range(len(names), len(inputs.args)))]
    arguments = [*zip(labels, inputs.args, strict=False), *sorted(inputs.kwargs.items())]
    return {place: tensor for name, value in arguments for place, tensor in _places(name, value)}


def with_tensors(inputs: Inputs, tensors: Mapping[str, Tensor]) -> Inputs:
    """`inputs` with other `tensors`, which are in the order of `by_place`."""
    remaining = iter(tensors.values())
    return inputs.map(lambda _: next(remaining))


def _places(place: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.ndim:
        yield place, value
    elif isinstance(value, Mapping | tuple | list):
        for key in sorted(value) if isinstance(value, Mapping) else range(len(value)):
            yield from _places(f"{place}/{key}", value[key])


def _rolled(tensors: Mapping[str, Tensor], padding: Padding, left: bool) -> dict[str, Tensor]:
    """The padded tensors with all their padding on one side. A call without the mask has no padding."""
    if padding["marker"] not in tensors:
        return {}
    is_real = (tensors[padding["marker"]] != padding["value"]).long()
    rows, length = is_real.shape
    passed = is_real.cumsum(1)
    before_first = (passed == 0).long().sum(1)
    up_to_last = (passed < passed[:, -1:]).long().sum(1) + 1
    shift = up_to_last if left else before_first
    row = torch.arange(rows, device=shift.device)[:, None]
    column = torch.arange(length, device=shift.device) + shift[:, None]
    column = torch.where(column < length, column, column - length)
    return {place: tensors[place][row, column] for place in padding["places"] if place in tensors}


def _blanked(tensor: Tensor, is_real: Tensor) -> Tensor:
    return torch.where(is_real[(..., *[None] * (tensor.ndim - 2))], tensor, torch.zeros_like(tensor))


def _fitted(tensor: Tensor, shape: list[int]) -> Tensor:
    width = math.prod(shape)
    return torch.nn.functional.pad(as_matrix(tensor), (0, width))[:, :width]
