"""Clusterings π: each maps a batch to one int64 cluster per row, exactly."""

from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.part import Part
from derand_torch.kernels.projection import Directions, View
from derand_torch.kernels.search import interval_of


class Clusters(Part):
    count: int | None = None  # None where clusters are not numbered from zero


class WholeRow(Clusters, tag="whole_row"):
    """Every distinct row is its own cluster."""

    def forward(self, view: View) -> Tensor:
        return fingerprint(view.inputs.tensors())


class Key(Clusters, tag="key"):
    """Rows that share the caller's key, such as a customer id, are one cluster."""

    def forward(self, view: View) -> Tensor:
        if view.key is None or view.key.is_floating_point():
            raise DerandError("This model hashes on a key. Call it as model(x, key=ids) with integer ids.")
        return view.key.long().reshape(-1)


class Bins(Clusters, tag="bins"):
    """Intervals of one projection."""

    direction: Directions
    edges: Tensor
    count: int

    def __init__(self, direction: Directions, edges: Tensor) -> None:
        super().__init__(direction=direction, edges=edges)
        self.count = len(edges) + 1

    def forward(self, view: View) -> Tensor:
        return interval_of(view.along(self.direction)[:, 0], self.edges)


class Tree(Clusters, tag="tree"):
    """A complete binary tree with one direction per level and one cut per node, in heap order from 1."""

    directions: Directions
    cuts: Tensor
    count: int

    def __init__(self, directions: Directions, cuts: Tensor) -> None:
        super().__init__(directions=directions, cuts=cuts)
        self.count = len(cuts)

    def forward(self, view: View) -> Tensor:
        first, *levels = view.along(self.directions).unbind(1)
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

    def forward(self, view: View) -> Tensor:
        return (view.along(self.centres) - self.half_squares).argmax(1)
