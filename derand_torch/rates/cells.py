"""Sorts rows into cells that no rate tells apart, so that any rate needs only a small table of counts."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise, starmap
from operator import add, mul

import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.labels import Labels
from derand_torch.rates.strata import Strata

ROWS = -1  # the column of a table of counts that holds the number of rows, after the events'
MAX_CELLS = 100_000
MOST_CROSSED = 4  # columns. The cells of all their combinations would double with each further one
_MAX_SPAN = 2**22


def column(labels: Labels, name: str) -> Tensor:
    if name not in labels.attributes:
        hint = nearest(name, labels.attributes) or f"Pass it, as in problem(scores, y, {name}=...)."
        raise DerandError(f"The rates use the column {name!r}, which the rows do not have. {hint}")
    return labels.attributes[name]


def partitions_for(together: Iterable[Iterable[str]]) -> list[list[str]]:
    """The columns of each partition, for rates that each name some columns `together`.

    >>> partitions_for(["a", "b", ""]), partitions_for(["a", "ab", "c", "d", "e", ""])
    ([['a', 'b']], [['a', 'b'], ['c'], ['d'], ['e']])
    """
    sets = list(dict.fromkeys(map(frozenset, together)))
    if len(columns := frozenset[str]().union(*sets)) <= MOST_CROSSED:
        return [sorted(columns)]
    return [sorted(own) for own in sets if not any(own < other for other in sets)]


class Cells:
    """A cell is a label and, for each column, one of the values that the rates name or "any other".

    Each of the `partitions` sorts all rows by some of the columns, so a row is in one cell of each. A rate is
    counted in the first that has its columns.

    Attributes:
        spans: Where each partition's cells are.
        y: Each cell's label.
        strata: With group probabilities, what the cells tell apart in place of the groups.
    """

    def __init__(
        self,
        classes: int,
        named: Mapping[str, Sequence[int]],
        partitions: Sequence[Sequence[str]],
        strata: Strata | None,
    ) -> None:
        self.strata = strata
        self.classes = classes
        self.partitions = partitions
        self._named = named
        sizes = [classes * math.prod(len(named[name]) + 1 for name in columns) for columns in partitions]
        self.count = sum(sizes)
        if self.count > MAX_CELLS:
            raise DerandError(
                f"The rates split the rows into {self.count:,} kinds, and the limit is {MAX_CELLS:,}. "
                "Name fewer columns in one rate, or fewer values."
            )
        self.spans = list(starmap(range, pairwise(accumulate(sizes, initial=0))))
        self.y = torch.arange(self.count) % classes
        self._lookups = [
            {name: _lookup(name, named[name], stride) for name, stride in self._strides(columns).items()}
            for columns in partitions
        ]

    def __call__(self, labels: Labels) -> Tensor:
        """Each row's cells `[rows, partitions]`, computed on the rows' device."""
        labels = self.strata.marked(labels) if self.strata else labels
        y = labels.y.long() if self.classes > 1 else torch.zeros_like(labels.y, dtype=torch.long)
        cells = y.repeat(len(self.partitions), 1)
        for cell, span, lookups in zip(cells, self.spans, self._lookups, strict=True):
            cell += span.start
            for name, (low, lookup) in lookups.items():
                if lookup.device != cell.device:
                    lookup = lookup.to(cell.device)
                    lookups[name] = low, lookup
                cell += lookup.index_select(0, (column(labels, name).long() - low).clamp_(0, len(lookup) - 1))
        return cells.T

    def home(self, columns: Collection[str]) -> int:
        """The partition that counts a rate with these `columns`."""
        return next(number for number, own in enumerate(self.partitions) if set(columns).issubset(own))

    def values_in(self, home: int) -> tuple[Tensor, dict[str, Tensor]]:
        """A partition's cells, and their values in each of its columns, where NaN is "any other"."""
        place = torch.arange(len(self.spans[home]))
        values = {}
        for name, stride in self._strides(self.partitions[home]).items():
            slots = torch.tensor([math.nan, *self._named[name]], dtype=torch.float64)
            values[name] = slots[place // stride % len(slots)]
        return self.spans[home].start + place, values

    def rows_in(self, table: Tensor) -> Tensor:
        """How many rows a table `[..., cells, events + 1]` counts."""
        return table[..., : self.spans[0].stop, ROWS].sum(-1)

    def _strides(self, columns: Sequence[str]) -> dict[str, int]:
        slots = (len(self._named[name]) + 1 for name in columns)
        return dict(zip(columns, accumulate(slots, mul, initial=self.classes), strict=False))


def _lookup(name: str, values: Sequence[int], stride: int) -> tuple[int, Tensor]:
    """The number below all `values`, and from there on what each number adds to a row's cell."""
    low = min(values) - 1
    span = max(values) - min(values) + 3
    if span > _MAX_SPAN:
        raise DerandError(f"The values of {name!r} are too far apart. Number them from 0.")
    lookup = torch.zeros(span, dtype=torch.long)
    lookup[torch.tensor(values) - low] = stride * torch.arange(1, len(values) + 1)
    return low, lookup


def of_rows(of_cells: Tensor, cells: Tensor) -> Tensor:
    """`[cells, ...]` to `[rows, ...]`: for each row, the sum over its `cells`."""
    return reduce(add, (of_cells.index_select(0, own) for own in cells.T))


def add_up(values: Tensor, bins: Tensor, count: int) -> Tensor:
    """`[rows, ...]` to `[count, ...]`: a row's `values` go to all its `bins` `[rows, partitions]`."""
    sums = values.new_zeros(count, *values.shape[1:])
    for own in bins.T:
        sums.index_add_(0, own, values)
    return sums


def tally(events: Tensor, bins: Tensor, count: int, weight: Tensor | None = None) -> Tensor:
    """Add up float64 `events` `[rows, models, E]`: `[models, count, E + 1]`, the rows last."""
    if weight is None:
        weight = events.new_ones(len(events))
    else:
        events = events * weight[:, None, None]
    sums = add_up(events.flatten(1).squeeze(1), bins, count).view(count, *events.shape[1:])
    rows = add_up(weight, bins, count)
    return torch.cat([sums, rows[:, None, None].expand(-1, events.shape[1], 1)], dim=2).transpose(0, 1)
