"""Fits clusterings to rows. Every cut lies between two training values, never on one."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.kernels.clusters import Bins, Clusters, Nearest, Tree
from derand_torch.kernels.projection import Directions, Grid
from derand_torch.solvers.rows import Rows

_MOST_ROWS = 16_384
_MOST_NUMBERS = 2**24
_POWER_ROUNDS = 3
_LLOYD_ROUNDS = 8
_MOST_CENTRES = 4096
_FEWEST_PER_CENTRE = 5


@dataclass
class Space:
    """The rows that clusters are fitted to, and the grid on which they will be computed.

    Fitting runs on the CPU. Other devices add floats in any order, so that each process would cut elsewhere.
    """

    grid: Grid
    rows: Rows

    @cached_property
    def x(self) -> Tensor:
        most = max(256, min(_MOST_ROWS, _MOST_NUMBERS // self.grid.width))
        return self.rows.thinned(most).features(self.grid.width).cpu()

    @cached_property
    def cpu_grid(self) -> Grid:
        return deepcopy(self.grid).cpu()

    def random_directions(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, self.grid.width, generator=generator)

    def project(self, weight: Tensor) -> tuple[Directions, Tensor]:
        directions = self.cpu_grid.directions(weight)
        return directions, self.cpu_grid(self.x, [directions])[0]


def cuts_at(values: Tensor, shares: Tensor) -> Tensor:
    """For each share, the midpoint between neighbouring values that leaves about that share below it.

    >>> cuts_at(torch.tensor([1.0, 1.0, 1.0, 3.0]), torch.tensor([0.5]))
    tensor([2.])
    """
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) < 2:
        return (distinct.sum() + 1).expand(len(shares)).clone()
    below = counts.cumsum(0)[:-1].double() / len(values)
    closest = torch.bucketize(shares.to(below), (below[1:] + below[:-1]) / 2)
    return (distinct[closest] + distinct[closest + 1]) / 2


def projection(space: Space, count: int, generator: torch.Generator) -> Bins:
    """Equally full intervals of one random projection."""
    direction, values = space.project(space.random_directions(1, generator))
    return Bins(direction, cuts_at(values[:, 0], torch.arange(1, count) / count))


def hyperplanes(space: Space, count: int, generator: torch.Generator) -> Tree:
    """The sides of log₂(count) random hyperplanes, each of which halves the rows."""
    directions, values = space.project(space.random_directions(_depth(count), generator))
    medians = [cuts_at(level, torch.tensor([0.5])).repeat(2**depth) for depth, level in enumerate(values.T)]
    return Tree(directions, torch.cat([values.new_zeros(1), *medians]))


def tree(space: Space, count: int, generator: torch.Generator) -> Tree:
    """Each level splits every node in two, along a direction of wide spread within the nodes."""
    x = space.x - space.x.mean(0)
    node = torch.zeros(len(x), dtype=torch.long)
    weights = []
    cuts = [x.new_zeros(1).double()]
    for depth, weight in enumerate(space.random_directions(_depth(count), generator)):
        for _ in range(_POWER_ROUNDS):
            weight = torch.nn.functional.normalize(_centred(x @ weight, node) @ x, dim=0)
        values = space.project(weight[None])[1][:, 0]
        cuts.append(_widest_cuts(values, node, 2**depth))
        weights.append(weight)
        node = 2 * node + (values > cuts[-1][node])
    return Tree(space.cpu_grid.directions(torch.stack(weights)), torch.cat(cuts))


def kmeans(space: Space, count: int, generator: torch.Generator) -> Nearest:
    """Lloyd's algorithm from random rows."""
    if count > _MOST_CENTRES:
        raise DerandError(f"kmeans takes up to {_MOST_CENTRES:,} clusters. Use the clustering 'tree'.")
    x = space.x
    centres = x[torch.randperm(len(x), generator=generator)[:count]]
    for _ in range(_LLOYD_ROUNDS):
        closest = (x @ centres.T - centres.square().sum(1) / 2).argmax(1)
        filled = closest.bincount(minlength=len(centres)) > 0
        centres = torch.where(filled[:, None], _means(x, closest, len(centres)), centres)
    # A saved model holds its centres, and the centre of a few rows would give those rows away.
    crowded = closest.bincount(minlength=len(centres)) >= _FEWEST_PER_CENTRE
    centres = centres[crowded] if crowded.any() else x.mean(0, keepdim=True)
    return Nearest(space.cpu_grid.directions(centres), centres.double().square().sum(1) / 2)


CLUSTERINGS: dict[str, Callable[[Space, int, torch.Generator], Clusters]] = {
    fit.__name__: fit for fit in (projection, hyperplanes, tree, kmeans)
}


def fit_clusters(name: str, space: Space, count: int, generator: torch.Generator) -> Clusters:
    if name not in CLUSTERINGS:
        raise DerandError(f"There is no clustering {name!r}. {nearest(name, CLUSTERINGS)}")
    fit = projection if count == 1 else CLUSTERINGS[name]
    return fit(space, count, generator).to(space.grid.scale.device)


def _widest_cuts(values: Tensor, node: Tensor, nodes: int) -> Tensor:
    """For each node, the cut that leaves the least variance within its sides. It falls where rows are sparse.

    A node whose values are all alike keeps them on one side.
    """
    order = values.argsort()
    order = order[node[order].argsort(stable=True)]
    values = values[order]
    node = node[order]
    sizes = node.bincount(minlength=nodes)
    below = torch.arange(1, len(node) + 1) - (sizes.cumsum(0) - sizes)[node]
    above = sizes[node] - below
    following = values.roll(-1)
    # Each node's centred values sum to zero, so one running sum serves them all.
    between = _centred(values, node).cumsum(0).square() / (below * above)
    between = torch.where((above > 0) & (following > values), between, -1.0)
    is_best = between == between.new_zeros(nodes).scatter_reduce(0, node, between, "amax")[node]
    beyond = values.new_zeros(nodes).scatter_reduce(0, node, values, "amax", include_self=False) + 1
    return beyond.scatter_reduce(0, node[is_best], (values + following)[is_best] / 2, "amin")


def _centred(values: Tensor, node: Tensor) -> Tensor:
    """Less the mean of their node."""
    means = node.bincount(values.double()) / node.bincount()
    return values - means.to(values.dtype).index_select(0, node)


def _depth(count: int) -> int:
    """Trees round the number of clusters down to a power of two."""
    return count.bit_length() - 1


def _means(x: Tensor, cluster: Tensor, count: int) -> Tensor:
    sums = x.new_zeros(count, x.shape[1]).index_add_(0, cluster, x)
    return sums / cluster.bincount(minlength=count).clamp(min=1)[:, None]
