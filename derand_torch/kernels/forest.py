"""Sums of decision trees, exactly and without walking them (after QuickScorer, Lucchese et al. 2015).

Each leaf is one bit. For every column and bin, a mask has the bits of the leaves that such a row can reach.
The AND of a row's masks leaves one bit in each tree. Leaf values are integers, so their sum is exact.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from derand_torch.kernels.saved_module import SavedModule

LEAVES = 15  # in one int16 word. A larger tree has several words, of which all but one end up zero.
SLOTS = 19  # zero and the powers of two up to 2¹⁴ all leave different remainders by this
UNIT = 2.0**-24  # what leaf values count in

# Times this de Bruijn sequence, the same words all differ in bits 12 to 15, and that needs no division.
_DE_BRUIJN = 0x135E
_CPU_WORDS = 2**18  # of a block of rows, so that they stay in cache
_DEVICE_WORDS = 2**26


class Columns(SavedModule, tag="columns"):
    """The features that trees split on: those at `numbers`, then each one-hot run `[start, width]`.

    A run is read as one column: the place of its one, counted from 1, or 0 if it has none.
    """

    format_version = 2
    numbers: Tensor
    runs: list[list[int]]
    places: Tensor  # [features up to the end of the last run, runs]

    def __init__(self, numbers: Tensor, runs: list[list[int]]) -> None:
        super().__init__(numbers=numbers, runs=runs)
        places = torch.zeros(len(runs), max(map(sum, runs), default=0), dtype=torch.float64)
        for own, (start, width) in zip(places, runs, strict=True):
            own[start : start + width] = torch.arange(1, width + 1)
        self.register_buffer("places", places.T.to(numbers.device), persistent=False)

    @staticmethod
    def of_all(features: int, runs: Sequence[Sequence[int]], without: Collection[int] = ()) -> "Columns":
        """Each of so many `features` that is in no run is a number. Those `without` are left out."""
        spans = [range(start, start + width) for start, width in runs]
        numbers = sorted(set(range(features)).difference(*spans, without))
        kept = [[span.start, len(span)] for span in spans if set(span).difference(without)]
        return Columns(torch.tensor(numbers, dtype=torch.long), kept)

    def __len__(self) -> int:
        return len(self.numbers) + len(self.runs)

    def spans(self) -> list[range]:
        """The features behind each column."""
        numbers = [range(feature, feature + 1) for feature in self.numbers.tolist()]
        return numbers + [range(start, start + width) for start, width in self.runs]

    def forward(self, x: Tensor) -> Tensor:
        """Float32 `[rows, features]` to float64 `[rows, columns]`. NaN is read as zero."""
        numbers = x.index_select(1, self.numbers).nan_to_num(0.0).double()
        if not self.runs:
            return numbers
        is_hot = x[:, : len(self.places)].to(torch.float64, copy=True).gt_(0.5)
        return torch.cat([numbers, is_hot @ self.places], dim=1)


class Forest(SavedModule, tag="forest"):
    """Gives each row's sums `[rows, outputs]`.

    Attributes:
        edges: `[columns, most]`, padded with infinity. A value's bin is the number of edges below it.
        masks: `[all columns' bins, words]`; a column's bins begin at its entry in `starts`.
        values: `[words, SLOTS]`, the leaf's value by its bit's remainder.
        words: How many consecutive words each output sums.
        plain: The trees that it was compiled from, for distilling. They are not saved.
    """

    format_version = 2
    columns: Columns
    edges: Tensor
    starts: Tensor
    masks: Tensor
    values: Tensor
    words: list[int]
    leaves: Tensor  # [words · 16]: `values` by `_slot`
    first_slots: Tensor
    plain: Any = None

    def __init__(
        self, columns: Columns, edges: Tensor, starts: Tensor, masks: Tensor, values: Tensor, words: list[int]
    ) -> None:
        super().__init__(columns=columns, edges=edges, starts=starts, masks=masks, values=values, words=words)
        bits = torch.tensor([0, *(2**leaf for leaf in range(LEAVES))], device=values.device)
        leaves = values[:, bits[_slot(bits).argsort()] % SLOTS]
        first_slots = torch.arange(0, leaves.numel(), len(bits), dtype=torch.int32, device=values.device)
        self.register_buffer("leaves", leaves.flatten() * UNIT, persistent=False)
        self.register_buffer("first_slots", first_slots, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._sums(x).T
        rows = max(1, (_CPU_WORDS if x.is_cpu else _DEVICE_WORDS) // len(self.values))
        return torch.cat([self._sums(block) for block in x.split(rows)], dim=1).T

    def leaf_counts(self, x: Tensor) -> Tensor:
        """How many of the rows end in each leaf: `[words, LEAVES]`."""
        blocks = x.split(max(1, _CPU_WORDS // len(self.values)))
        counts = torch.stack(
            [self._slots(block).flatten().bincount(None, len(self.leaves)) for block in blocks]
        )
        return counts.sum(0).view(len(self.values), -1)[:, _slot(2 ** torch.arange(LEAVES))]

    def _bins(self, x: Tensor) -> Tensor:
        """Each value's row of `masks`: `[columns, rows]`."""
        values = self.columns(x).T.contiguous()
        if torch.compiler.is_exporting():  # ONNX has no batched search
            bins = torch.stack([torch.bucketize(*pair) for pair in zip(values, self.edges, strict=True)])
        else:
            bins = torch.searchsorted(self.edges, values)
        return bins + self.starts[:, None]

    def _slots(self, x: Tensor) -> Tensor:
        """Each row's places in `leaves`: `[rows, words]`."""
        masks = self.masks
        first, *rest = self._bins(x).unbind()
        reached = masks.index_select(0, first)
        for bins in rest:
            reached &= masks.index_select(0, bins)
        return _slot(reached).add_(self.first_slots)

    def _sums(self, x: Tensor) -> Tensor:
        """`[outputs, rows]`, because arithmetic across a few outputs is fast only along the rows."""
        slots = self._slots(x)
        leaves = self.leaves.index_select(0, slots.flatten()).view_as(slots)
        return torch.stack([own.sum(1) for own in leaves.split(self.words, dim=1)])


def _slot(words: Tensor) -> Tensor:
    """A place of its own for a word with no bit set, and for each word with one.

    >>> sorted(_slot(torch.tensor([0, *(2**leaf for leaf in range(LEAVES))])).tolist()) == list(range(16))
    True
    """
    return ((words.int() * _DE_BRUIJN) >> 12) & 15
