"""Sorts rows into cells that no rate tells apart, so that any rate needs only a small table of counts."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.labels import Labels

ROWS = -1  # the column of a table of counts that holds the number of rows, after the events'
MAX_CELLS = 100_000
_MAX_SPAN = 2**22


def column(labels: Labels, name: str) -> Tensor:
    if name not in labels.attributes:
        hint = nearest(name, labels.attributes) or f"Pass it, as in problem(scores, y, {name}=...)."
        raise DerandError(f"The rates use the column {name!r}, which the rows do not have. {hint}")
    return labels.attributes[name]


class Cells:
    """A cell is a label and, for each column, one of the values that the rates name or "any other"."""

    def __init__(self, classes: int, named: Mapping[str, Sequence[int]]) -> None:
        self.classes = classes
        self.count = classes * math.prod(len(values) + 1 for values in named.values())
        if self.count > MAX_CELLS:
            raise DerandError(
                f"The rates split the rows into {self.count:,} kinds, and the limit is {MAX_CELLS:,}. "
                "Constrain fewer columns or values."
            )
        index = torch.arange(self.count)
        stride = classes
        self.y = index % classes
        self.values: dict[str, Tensor] = {}  # each cell's value in each column; NaN for "any other"
        self._lookups: dict[str, tuple[int, Tensor]] = {}
        for name, values in named.items():
            low = min(values) - 1
            span = max(values) - min(values) + 3
            if span > _MAX_SPAN:
                raise DerandError(f"The values of {name!r} are too far apart. Number them from 0.")
            lookup = torch.zeros(span, dtype=torch.long)
            lookup[torch.tensor(values) - low] = stride * torch.arange(1, len(values) + 1)
            self._lookups[name] = low, lookup
            slots = torch.tensor([math.nan, *values], dtype=torch.float64)
            self.values[name] = slots[index // stride % len(slots)]
            stride *= len(slots)

    def __call__(self, labels: Labels) -> Tensor:
        """Each row's cell, computed on the rows' device."""
        cell = labels.y.long() if self.classes > 1 else torch.zeros_like(labels.y, dtype=torch.long)
        for name, (low, lookup) in self._lookups.items():
            if lookup.device != cell.device:
                lookup = lookup.to(cell.device)
                self._lookups[name] = low, lookup
            cell = cell + lookup.index_select(
                0, (column(labels, name).long() - low).clamp_(0, len(lookup) - 1)
            )
        return cell


def tally(events: Tensor, bins: Tensor, count: int, weight: Tensor | None = None) -> Tensor:
    """Sum float64 `events` `[rows, models, E]` by bin: `[models, count, E + 1]`, the rows last."""
    if weight is None:
        weight = events.new_ones(len(events))
    else:
        events = events * weight[:, None, None]
    sums = events.new_zeros(count, *events.shape[1:]).index_add_(0, bins, events)
    rows = events.new_zeros(count).index_add_(0, bins, weight)
    return torch.cat([sums, rows[:, None, None].expand(-1, events.shape[1], 1)], dim=2).transpose(0, 1)
