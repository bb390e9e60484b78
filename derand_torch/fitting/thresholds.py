"""Candidates that put thresholds on one fixed score."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.kernels.members import Members
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.best_response import Responses, best_responses
from derand_torch.solvers.cuts import Cuts, best_cut, is_worth_every_cut
from derand_torch.solvers.ensemble import Pool, Widen
from derand_torch.solvers.rows import count_members
from derand_torch.strategies.base import FitData


class Found(NamedTuple):
    """The result of a search. The pool's first member is the best without constraints."""

    pool: Pool
    data: FitData
    multipliers: Tensor  # for each member, those that it responds to, by constraint
    widen: Widen | None = None  # where searching again is cheap


def search_thresholds(
    compiled: CompiledProblem, scores: Tensor, side: Tensor, sides: int, labels: Labels
) -> Responses:
    """Row i is accepted if `scores[i]` is above the threshold of `side[i]`: its group, or 0 for all rows."""
    if compiled.output.kind != "binary" or compiled.output.width > 1 or not len(compiled.goal):
        raise DerandError("Thresholds on a score need two classes, one head and a linear objective.")
    if len(wrong := (~scores.isfinite()).nonzero()):
        raise DerandError(f"The score of row {int(wrong[0])} is not a finite number.")
    row_counts = compiled.row_counts(labels)
    cell = compiled.cells(labels)
    weight = labels.weight

    def cuts_of(rows: Tensor) -> Cuts:
        if not len(rows):  # with nothing to go by, a side takes the cuts of all rows and counts none
            return Cuts(scores, cell, compiled.cells.count, torch.zeros_like(scores))
        own_weight = None if weight is None else weight[rows]
        return Cuts(scores.take(rows), cell[rows], compiled.cells.count, own_weight)

    cuts = [cuts_of((side == each).nonzero()[:, 0]) for each in range(sides)]

    def respond(costs: Tensor) -> tuple[Tensor, Tensor]:
        edges, accepted = zip(*(each.cheapest(costs[:, 0]) for each in cuts), strict=True)
        return torch.stack(edges), torch.stack([torch.stack(accepted).sum(0), row_counts[:, ROWS]], dim=1)

    found = best_responses(compiled, row_counts, respond)
    if not is_worth_every_cut(compiled, found.terms):
        return found
    edge, terms = best_cut(compiled, scores, labels)
    return found.with_member(edge.expand(sides), terms)


def thresholds_on_feature(data: FitData, feature: int, group_features: Sequence[int]) -> Found:
    """As linear members. With the one-hot `group_features`, each group has its own threshold."""
    compiled = data.require_compiled("Thresholds")
    rows = data.rows
    groups = list(group_features)
    (x,) = rows.widest().args
    side = rows.labels.attributes["group"] if groups else torch.zeros_like(rows.labels.y)
    responses = search_thresholds(compiled, x[:, feature], side, len(groups) or 1, rows.labels)
    layers = []
    for thresholds in responses.parameters:
        layer = nn.utils.skip_init(nn.Linear, x.shape[1], 1, dtype=torch.float64).requires_grad_(False)
        layer.weight.zero_()[0, feature] = 1
        layer.weight[0, groups] = -thresholds[: len(groups)]
        layer.bias[0] = 0 if groups else -thresholds[0]
        layers.append(layer)
    members = Members.of(layers, compiled.output, rows.widest())
    return Found(
        Pool.of(members, compiled.terms(count_members(members, compiled, rows))), data, responses.multipliers
    )
