"""Counts for every threshold of a score at once, so that the best one for any costs is a look-up."""

import torch
from torch import Tensor

_MOST_CUTS = 1024
_MOST_COUNTS = 2**22


class Cuts:
    """`edges[k]` is a threshold, and `accepted[k, cell]` counts the rows that score above it."""

    def __init__(
        self, scores: Tensor, cell: Tensor, cells: int, weight: Tensor | None, most: int = _MOST_CUTS
    ) -> None:
        most = max(8, min(most, _MOST_COUNTS // cells))
        scores = scores.double().contiguous()
        marks = torch.cat(
            [scores[:: -(-len(scores) // most)], *(end[None] for end in scores.aminmax())]
        ).unique()
        edges = torch.cat([marks[:1] - 1, (marks[1:] + marks[:-1]) / 2, marks[-1:] + 1])
        between = torch.bincount(
            torch.bucketize(scores, edges) * cells + cell, weight, (len(edges) + 1) * cells
        )
        between = between.view(-1, cells).double()
        self.edges = edges.cpu()
        self.accepted = (between.sum(0) - between.cumsum(0))[:-1].cpu()

    def cheapest(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        """The threshold at which accepting costs least, given `costs` `[cells]` a row, and its counts."""
        best = int(torch.mv(self.accepted, costs).argmin())
        return self.edges[best], self.accepted[best]
