"""Constraints on a frozen score: the best mixture of thresholds, found by column generation."""

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.column_generation import PENALTY, price
from derand_torch.solvers.cuts import Cuts
from derand_torch.solvers.mixing import mix

_MOST_ROUNDS = 1_000
_GOOD_ENOUGH = 1e-6  # how far from the best mixture's objective the search may stop


def search_thresholds(
    compiled: CompiledProblem, scores: Tensor, side: Tensor, sides: int, labels: Labels
) -> tuple[Tensor, Tensor]:
    """Thresholds `[members, sides]` that the best mixture needs, and their terms.

    Row i is accepted if `scores[i]` is above the threshold of `side[i]`: its group, or 0 for all rows. The
    first member is the best one without constraints.
    """
    if compiled.output.kind != "binary" or compiled.output.width > 1 or not len(compiled.goal):
        raise DerandError("Thresholds on a score need two classes, one head and a linear objective.")
    if not scores.isfinite().all():
        raise DerandError(
            f"The score of row {int((~scores.isfinite()).nonzero()[0])} is not a finite number."
        )
    row_counts = compiled.row_counts(labels)
    cell = compiled.cells(labels)
    compiled.require_rows(row_counts)
    cuts = [
        Cuts(scores[rows], cell[rows], compiled.cells.count, labels[rows].weight)
        for rows in (side == each for each in range(sides))
    ]
    thresholds = []
    terms = []

    def add(costs: Tensor) -> None:
        edges, accepted = zip(*(each.cheapest(costs) for each in cuts), strict=True)
        thresholds.append(torch.stack(edges))
        terms.append(compiled.terms(torch.stack([torch.stack(accepted).sum(0), row_counts[:, -1]], dim=1)))

    goal = compiled.goal
    limits = compiled.limits
    unconstrained = torch.cat([torch.ones(len(goal)) / len(goal), torch.zeros(len(limits))]).double()
    add(price(compiled, unconstrained, row_counts)[:, 0])
    for sign in (1, -1):  # accept nobody, and everybody
        add(sign * torch.ones_like(row_counts[:, 0]))
    centre = unconstrained
    for _ in range(_MOST_ROUNDS):
        weights, _, duals = mix(torch.stack(terms), goal, limits, penalty=PENALTY)
        current = weights @ torch.stack(terms)
        add(price(compiled, duals, row_counts)[:, 0])
        if duals @ torch.cat([goal(current - terms[-1]), limits(current - terms[-1])]) < _GOOD_ENOUGH:
            break
        centre = centre.lerp(duals, 0.3)  # duals swing widely; a column from their average saves rounds
        add(price(compiled, centre, row_counts)[:, 0])
    return torch.stack(thresholds), torch.stack(terms)
