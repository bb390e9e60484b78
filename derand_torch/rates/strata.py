"""Counts the rates of groups that are known only as probabilities.

If a row's probabilities p say nothing more once its group is known, an event's chance is p·θ, where θ holds
each group's. So θ is the slope of the event on p, which is M⁻¹·Σ p·event for M = Σ p·pᵀ. That is an ordinary
count in which a row belongs to each group by a *membership* that may be negative. Rows with nearly the same p
share a stratum and its membership, so the strata take the place of groups in the cells, and no solver
need know.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.rates.labels import GROUP, Labels

_MOST_SPLITS = 8
_LEAST_SIGNAL = 1e-3  # for any contrast between groups


@dataclass(frozen=True)
class Strata:
    """The leaves of a tree that splits at the mean of the widest probability; then one for each sure group.

    Attributes:
        splits: For each level of the tree, its nodes' columns and cuts.
        means: `[strata, groups]`, the probabilities of each stratum.
        memberships: Likewise, what a row counts for each group. Zero if the groups cannot be told apart.
        signal: The share of the variation in the true groups that the probabilities explain.
    """

    splits: list[tuple[Tensor, Tensor]]
    means: Tensor
    memberships: Tensor
    signal: float

    @staticmethod
    def of(labels: Labels) -> "Strata":
        assert labels.group_probabilities is not None
        probabilities = labels.group_probabilities.cpu()
        weight = (labels.times * (1 if labels.weight is None else labels.weight)).cpu().double()
        groups = probabilities.shape[1]
        top = probabilities.amax(1)
        is_unsure = (top > 0) & (top < 1)
        splits, means, sizes = _grow(
            probabilities[is_unsure], weight[is_unsure], min(_MOST_SPLITS, 2 + 2 * groups)
        )
        means = torch.cat([means, torch.eye(groups)])
        sizes = torch.cat([sizes, weight[top == 1] @ probabilities[top == 1]])
        return Strata(splits, means, *_memberships(means, sizes))

    def by_weighting(self) -> "Strata":
        """A row counts for each group by its probability, which pulls the groups' rates together."""
        return replace(self, memberships=self.means)

    def membership(self, strata: Tensor, group: int) -> Tensor:
        """What a row of each of the `strata` counts for the `group`. NaN is no stratum."""
        return self.memberships[strata.nan_to_num(0).long(), group] * ~strata.isnan()

    def marked(self, labels: Labels) -> Labels:
        """With each row's stratum in place of its group, or -1 for a row in no group."""
        probabilities = labels.group_probabilities
        assert probabilities is not None
        node = torch.zeros_like(labels.y, dtype=torch.long)
        for columns, cuts in self.splits:
            node = _child(probabilities, node, columns.to(node.device), cuts.to(node.device))
        top, likeliest = probabilities.max(1)
        stratum = torch.where(top == 1, 2 ** len(self.splits) + likeliest, node).where(top > 0, -1)
        return replace(labels, attributes=labels.attributes | {GROUP: stratum})


def in_each_group(labels: Labels) -> Labels:
    """Each row once for each group, as if it were surely in it, and weighted by the probability of that."""
    assert labels.group_probabilities is not None
    rows, groups = labels.group_probabilities.shape
    copies = labels.map(lambda tensor: tensor.repeat_interleave(groups, dim=0))
    group = torch.arange(groups, device=labels.y.device).repeat(rows)
    return replace(
        copies,
        attributes=copies.attributes | {GROUP: group},
        weight=labels.group_probabilities.flatten() * (1 if copies.weight is None else copies.weight),
        group_probabilities=torch.nn.functional.one_hot(group, groups).double(),
    )


def _grow(
    probabilities: Tensor, weight: Tensor, depth: int
) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
    """The splits, and the leaves' means and weights. A node without rows keeps the mean of its parent."""
    groups = probabilities.shape[1]
    node = torch.zeros(len(weight), dtype=torch.long)
    means = torch.full((1, groups), 1 / groups, dtype=torch.float64)
    splits: list[tuple[Tensor, Tensor]] = []

    def sums(values: Tensor) -> Tensor:
        return torch.zeros_like(means).index_add_(0, node, weight[:, None] * values)

    while True:
        totals = sums(probabilities)
        sizes = totals.sum(1, keepdim=True)
        means = torch.where(sizes > 0, totals / sizes, means)
        if len(splits) == depth:
            return splits, means, sizes[:, 0]
        # In float32, so that the order of the rows does not choose between equally wide columns.
        columns = sums((probabilities - means[node]).square()).float().argmax(1)
        splits.append((columns, means.gather(1, columns[:, None])[:, 0] + 1e-9))
        node = _child(probabilities, node, *splits[-1])
        means = means.repeat_interleave(2, dim=0)


def _child(probabilities: Tensor, node: Tensor, columns: Tensor, cuts: Tensor) -> Tensor:
    return 2 * node + (probabilities.gather(1, columns[node, None])[:, 0] > cuts[node])


def _memberships(means: Tensor, sizes: Tensor) -> tuple[Tensor, float]:
    """They add up to one over the groups, and to each group's size over the rows. Then the signal."""
    totals = sizes @ means
    scale = totals.sqrt().clamp(min=1e-150)
    # M in the groups' own scales is the identity for known groups. Its largest eigenvalue is always one.
    moments = (means.T * sizes) @ means / scale / scale[:, None] + torch.diag(totals == 0)
    signals = torch.linalg.eigvalsh(moments)[:-1]
    if signals[0] < _LEAST_SIGNAL:
        return torch.zeros_like(means), 0.0
    return torch.linalg.solve(moments, (means / scale * (totals > 0)).T).T * scale, signals.mean().item()
