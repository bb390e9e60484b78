"""Solves a problem whose forms are curved, as a sequence of linear programs.

Each program takes the tangent at the last one's solution. For one ratio as the objective that is Dinkelbach's
method, and finds the best mixture. In general it finds one that no small change improves. A fence keeps the
terms that bend a form near their last values, and closes in when steps turn back, so the last tangent
is exact.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.linear_forms import ONE, LinearForms
from derand_torch.rates.ratios import SMALLEST_DENOMINATOR
from derand_torch.solvers.program import Fence, Mixture

EXACT = 1e-4  # a step that moves no curved rate and no bending term more is off by about its square
ROUGH = 1e-2  # enough for multipliers

_FIRST_REACH = 0.5  # of a bending term's logarithm
_TURN = 0.4  # what is left of the reach after a step that turns back
_FREE_STEPS = 10  # after which the fence closes in at every step
_CLOSING = 0.7
_MOST_STEPS = 40
_SHARE_OF_OTHERS = 0.02  # in the start, so that no bending term is zero

Solve = Callable[[LinearForms, LinearForms, Fence], Mixture]  # from a goal, limits and a fence


def settled(compiled: CompiledProblem, terms: Tensor, solve: Solve, precision: float = EXACT) -> Mixture:
    """What `solve` gives for the members with these `terms`, once its solution and the tangent agree."""
    curved = compiled.curved_rates
    if not len(curved):
        return solve(compiled.goal, compiled.limits, None)
    bending = compiled.bending_terms
    near = terms[compiled.loss(terms).argmin()].lerp(terms.mean(0), _SHARE_OF_OTHERS)
    reach = torch.full((len(curved),), _FIRST_REACH, dtype=torch.float64)
    earlier = torch.zeros_like(reach)
    for step in range(_MOST_STEPS):
        mixture = solve(*compiled.tangent(near), _fence(bending, near, reach))
        reached = mixture.weights @ terms
        move = (reached / near)[bending].log().nan_to_num(0.0)
        change = (compiled.values(reached) - compiled.values(near))[curved].nan_to_num(0.0)
        if max(move.abs().max(), change.abs().max()) <= precision:
            break
        reach = torch.where(move * earlier < 0, _TURN * reach.minimum(move.abs().clamp(min=precision)), reach)
        reach *= _CLOSING if step >= _FREE_STEPS else 1
        earlier = move
        near = reached
    return mixture


def _fence(bending: Tensor, near: Tensor, reach: Tensor) -> LinearForms:
    """Each of the `bending` terms is within a factor of e to the `reach` of its value `near`."""
    present = near[bending]
    most = present.clamp(min=SMALLEST_DENOMINATOR) * reach.exp()
    least = present / reach.exp()
    ones = torch.ones_like(present)
    index = torch.stack([bending, torch.full_like(bending, ONE)], dim=1)
    weight = torch.cat([torch.stack([ones, -most], dim=1), torch.stack([-ones, least], dim=1)])
    return LinearForms(index.repeat(2, 1), weight)
