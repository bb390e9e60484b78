"""Moves single clusters to other members until the constraints are met, or no move comes closer."""

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem

_MOST_MOVES = 40
_WORK = 2**21  # inequalities evaluated to choose one move
_SORTING = 16  # what a form costs in a spread, whose ends are sorted
_OBJECTIVE_WEIGHT = 0.05  # enough to choose among moves that help the constraints alike


def repaired(compiled: CompiledProblem, terms: Tensor, choice: Tensor, allowed: float) -> Tensor:
    """`choice` `[clusters]`, moved towards an `allowed` violation, for terms `[clusters, members, terms]`."""
    clusters, members, _ = terms.shape
    every = torch.arange(clusters)
    choice = choice.clone()
    forms = max(1, min(len(compiled.limits), _SORTING * compiled.limits.work))
    stride = -(-clusters * members * forms // _WORK)
    best = choice.clone()
    least = torch.inf
    for step in range(_MOST_MOVES):
        total = terms[every, choice].sum(0)
        if (violation := compiled.violation(total).item()) < least:
            best = choice.clone()
            least = violation
        if violation <= allowed:
            break
        tried = every[step % min(stride, clusters) :: stride]
        totals = total + terms[tried] - terms[tried, choice[tried], None]
        costs = _cost(compiled, totals)
        if costs.min() < _cost(compiled, total) - 1e-12:
            cluster, member = divmod(int(costs.argmin()), members)
            choice[tried[cluster]] = member
        elif stride == 1:
            break
    return best


def _cost(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    return compiled.distance(terms) + _OBJECTIVE_WEIGHT * compiled.loss(terms) / compiled.goal_size
