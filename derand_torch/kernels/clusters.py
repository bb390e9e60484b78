"""Clusterings π: each maps a batch to one int64 cluster per row, exactly."""

from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.lookup import interval_of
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
