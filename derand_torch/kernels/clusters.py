"""Clusterings π: each maps a batch to one int64 cluster per row, exactly."""

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.projection import Directions, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule


class Clusters(SavedModule):
    count: int | None = None  # None where clusters are not numbered from zero


class WholeRow(Clusters, tag="whole_row"):
    """Every distinct row is its own cluster."""

    def forward(self, batch: ProjectedBatch) -> Tensor:
        return fingerprint(batch.inputs.tensors())


class Key(Clusters, tag="key"):
    """Rows that share the caller's key, such as a customer id, are one cluster."""

    def forward(self, batch: ProjectedBatch) -> Tensor:
        if batch.key is None or batch.key.is_floating_point():
            raise DerandError("This model hashes on a key. Call it as model(x, key=ids) with integer ids.")
        return batch.key.long().reshape(-1)


class Bins(Clusters, tag="bins"):
    """Intervals of one projection."""

    direction: Directions
    edges: Tensor
    count: int

    def __init__(self, direction: Directions, edges: Tensor) -> None:
        super().__init__(direction=direction, edges=edges)
        self.count = len(edges) + 1

    def forward(self, batch: ProjectedBatch) -> Tensor:
        return interval_of(batch.along(self.direction)[:, 0], self.edges)


class Tree(Clusters, tag="tree"):
    """A complete binary tree with one direction per level and one cut per node, in heap order from 1."""

    directions: Directions
    cuts: Tensor
    count: int

    def __init__(self, directions: Directions, cuts: Tensor) -> None:
        super().__init__(directions=directions, cuts=cuts)
        self.count = len(cuts)

    def forward(self, batch: ProjectedBatch) -> Tensor:
        first, *levels = batch.along(self.directions).unbind(1)
        node = 2 + (first > self.cuts[1]).long()
        for level in levels:
            node = 2 * node + (level > self.cuts.index_select(0, node)).long()
        return node - self.count


class Nearest(Clusters, tag="nearest"):
    """The nearest centre c, which maximises x·c − |c|²/2."""

    centres: Directions
    half_squares: Tensor
    count: int

    def __init__(self, centres: Directions, half_squares: Tensor) -> None:
        super().__init__(centres=centres, half_squares=half_squares)
        self.count = len(half_squares)

    def forward(self, batch: ProjectedBatch) -> Tensor:
        return (batch.along(self.centres) - self.half_squares).argmax(1)


_SLOTS = 4096
_MOST_STEPS = 6
_FEW_VALUES = 8192


def interval_of(values: Tensor, edges: Tensor) -> Tensor:
    """`torch.bucketize(values, edges)`, several times as fast for many values on a CPU.

    A value's slot never falls as the value rises, so only the edges in its own slot are left to compare.
    """
    values = values.contiguous()
    if torch.compiler.is_exporting() or not values.is_cpu or len(values) < _FEW_VALUES or not len(edges):
        return torch.bucketize(values, edges)
    scale = (_SLOTS - 1) / (edges[-1] - edges[0]).clamp(min=1e-200)

    def slot(x: Tensor) -> Tensor:
        return (x - edges[0]).mul_(scale).clamp_(0, _SLOTS - 1).long()

    crowd = slot(edges).bincount(minlength=_SLOTS)
    if (steps := int(crowd.max())) > _MOST_STEPS:
        return torch.bucketize(values, edges)
    below = (crowd.cumsum(0) - crowd).index_select(0, slot(values))
    ends = torch.cat([edges, edges.new_full((1,), torch.inf)])
    for _ in range(steps):
        below += values > ends.index_select(0, below)
    return below
