"""Sums of decision trees, exactly and without walking them (after QuickScorer, Lucchese et al. 2015).

Each leaf is one bit. For every column and bin, a mask has the bits of the leaves that such a row can reach.
The AND of a row's masks leaves one bit in each tree. Leaf values are integers, so their sum is exact.
"""

import torch
from torch import Tensor

from derand_torch.kernels.saved_module import SavedModule

LEAVES = 15  # in one int16 word. A larger tree has several words, of which all but one end up zero.
SLOTS = 19  # zero and the powers of two up to 2¹⁴ all leave different remainders by this
UNIT = 2.0**-24  # what leaf values count in

_CPU_WORDS = 2**20  # gathered at once, so that they stay in cache
_DEVICE_WORDS = 2**27
_BINNED_ROWS = 2**13


class Columns(SavedModule, tag="columns"):
    """The features that trees split on: those at `numbers`, then each one-hot run `[start, width]`.

    A run is read as one column: the place of its one, counted from 1, or 0 if it has none.
    """

    format_version = 2
    numbers: Tensor
    runs: list[list[int]]
    hot: Tensor
    places: Tensor

    def __init__(self, numbers: Tensor, runs: list[list[int]]) -> None:
        super().__init__(numbers=numbers, runs=runs)
        hot = [feature for start, width in runs for feature in range(start, start + width)]
        places = torch.block_diag(*(torch.arange(1.0, width + 1)[:, None] for _, width in runs))
        self.register_buffer("hot", torch.tensor(hot, dtype=torch.long), persistent=False)
        self.register_buffer("places", places.double(), persistent=False)

    def __len__(self) -> int:
        return len(self.numbers) + len(self.runs)

    def forward(self, x: Tensor) -> Tensor:
        """Float32 `[rows, features]` to float64 `[rows, columns]`. NaN is read as zero."""
        numbers = x.index_select(1, self.numbers).nan_to_num(0.0).double()
        if not self.runs:
            return numbers
        codes = (x > 0.5).index_select(1, self.hot).double() @ self.places
        return torch.cat([numbers, codes], dim=1)


class Forest(SavedModule, tag="forest"):
    """Gives each row's sums `[rows, outputs]`.

    Attributes:
        edges: `[columns, most]`, padded with infinity. A value's bin is the number of edges below it.
        masks: `[all columns' bins, words]`; a column's bins begin at its entry in `starts`.
        values: `[words, SLOTS]`, the leaf's value by its bit's remainder.
        words: How many consecutive words each output sums.
    """

    format_version = 2
    columns: Columns
    edges: Tensor
    starts: Tensor
    masks: Tensor
    values: Tensor
    words: list[int]

    def __init__(
        self, columns: Columns, edges: Tensor, starts: Tensor, masks: Tensor, values: Tensor, words: list[int]
    ) -> None:
        super().__init__(columns=columns, edges=edges, starts=starts, masks=masks, values=values, words=words)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._sums(self._bins(x))
        budget = _CPU_WORDS if x.is_cpu else _DEVICE_WORDS
        rows = max(1, budget // (len(self.edges) * len(self.values)))
        blocks = (self._bins(part) for part in x.split(max(rows, _BINNED_ROWS)))
        return torch.cat([self._sums(bins) for block in blocks for bins in block.split(rows, dim=1)])

    def _bins(self, x: Tensor) -> Tensor:
        """Each value's row of `masks`: `[columns, rows]`."""
        values = self.columns(x).T.contiguous()
        if torch.compiler.is_exporting():  # ONNX has no batched search
            bins = torch.stack([torch.bucketize(*pair) for pair in zip(values, self.edges, strict=True)])
        else:
            bins = torch.searchsorted(self.edges, values)
        return bins + self.starts[:, None]

    def _sums(self, bins: Tensor) -> Tensor:
        words = len(self.values)
        reached = self.masks.index_select(0, bins.flatten()).view(len(self.edges), -1, words)
        while (count := len(reached)) > 1:
            half = (count + 1) // 2  # with an odd count the halves overlap, which an AND does not mind
            reached = reached[:half] & reached[count - half :]
        first_slot = torch.arange(0, words * SLOTS, SLOTS, dtype=torch.int32, device=bins.device)
        slots = reached[0].int() % SLOTS + first_slot
        leaves = self.values.flatten().index_select(0, slots.flatten()).view(-1, words)
        return torch.stack([own.sum(1) for own in leaves.split(self.words, dim=1)], dim=1) * UNIT
