"""Counts for every threshold of a score at once, so that the best one for any costs is a look-up."""

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

_MOST_CUTS = 1024
_MOST_COUNTS = 2**22


class Cuts:
    """`edges[k]` is a threshold, and `accepted[k, cell]` counts the rows that score above it."""

    def __init__(
        self, scores: Tensor, cells: Tensor, count: int, weight: Tensor | None, most: int = _MOST_CUTS
    ) -> None:
        most = max(8, min(most, _MOST_COUNTS // count))
        scores = scores.double().contiguous()
        marks = torch.cat(
            [scores[:: -(-len(scores) // most)], *(end[None] for end in scores.aminmax())]
        ).unique()
        edges = torch.cat([marks[:1] - 1, (marks[1:] + marks[:-1]) / 2, marks[-1:] + 1])
        band = torch.bucketize(scores, edges) * count
        weight = torch.ones_like(scores) if weight is None else weight
        between = scores.new_zeros(len(edges) + 1, count)
        for own in cells.T:
            between.view(-1).scatter_add_(0, band + own, weight)
        self.edges = edges.cpu()
        self.accepted = (between.sum(0) - between.cumsum(0))[:-1].cpu()

    def cheapest(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        """The threshold at which accepting costs least, given `costs` `[cells]` a row, and its counts."""
        best = int(torch.mv(self.accepted, costs).argmin())
        return self.edges[best], self.accepted[best]


def bounds_ratio(compiled: CompiledProblem) -> bool:
    return len(compiled.limits) > compiled.stated.stop


def is_worth_every_cut(compiled: CompiledProblem, terms: Tensor) -> bool:
    """Whether a ratio is bounded, or none of the members with these `terms` meets the constraints."""
    return bounds_ratio(compiled) or bool(compiled.violation(terms).min() > 0)


def best_cut(compiled: CompiledProblem, scores: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """The best threshold on `scores` that meets the constraints, or else the closest; and its terms.

    Prices find only the corners of the thresholds' hull, and a ratio's best threshold is seldom one.
    """
    cuts = Cuts(scores, compiled.cells(labels), compiled.cells.count, labels.weight, most=len(scores))
    rows = compiled.row_counts(labels)[:, -1]
    terms = compiled.terms(torch.stack([cuts.accepted, rows.expand_as(cuts.accepted)], dim=2))
    best = compiled.best_alone(terms)
    return cuts.edges[best], terms[best]
