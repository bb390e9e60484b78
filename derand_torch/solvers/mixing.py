"""Weighs members by linear programs: once for multipliers, or in turns to shrink a pool."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.linear_forms import LinearForms
from derand_torch.solvers.program import TOLERANCE, Fence, Mixture, Program
from derand_torch.solvers.tangents import ROUGH, settled

_MARGIN = 1e-6  # asked of every inequality if it can be had, so that solver tolerance leaves none exceeded
_WIDEST_RANGE = 1e6  # from one up to the largest number in a program


def mix(
    terms: Tensor, goal: LinearForms, limits: LinearForms, fence: Fence = None, **settings: Any
) -> Mixture:
    """The solution of a `Program` with these `settings`, for members that are all known."""
    program = Program(goal, limits, fence, **settings)
    program.add(terms)
    return program.solve()


def priced_mixture(compiled: CompiledProblem, terms: Tensor, **settings: Any) -> Mixture:
    """As `mix`, for a problem that may be curved. The multipliers are for its tangent at the mixture."""
    return settled(compiled, terms, partial(mix, without_units(compiled, terms), **settings), ROUGH)


def shrink(terms: Tensor, goal: LinearForms, limits: LinearForms, fence: Fence, owner: Tensor) -> Mixture:
    """The mixture with the least worst violation, and among those the best objective.

    Where the constraints conflict, only those at fault stay exceeded: the rest are tightened in turn.
    """
    room = torch.zeros(len(limits), dtype=torch.float64)
    free = torch.ones(len(limits), dtype=torch.bool)
    while free.any():
        closest = mix(terms, goal[:0], limits, fence, room=room, elastic=free, least_slack=-_MARGIN)
        room[free] = closest.slack + 2 * TOLERANCE
        at_fault = free & torch.isin(owner, owner[free & (closest.multipliers > TOLERANCE)])
        if closest.slack <= TOLERANCE or not at_fault.any():
            break
        free &= ~at_fault
        # Each round builds on the last one's solution, so that must stay well inside what is now fixed.
        room = torch.where(free, 0.0, torch.maximum(room, limits(closest.weights @ terms) + _MARGIN / 10))
    return mix(terms, goal, limits, fence, room=room, elastic=torch.zeros_like(free))


def best_mixture(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    solve = partial(shrink, without_units(compiled, terms), owner=compiled.owner)
    weights = settled(compiled, terms, solve).weights
    if compiled.violation(weights @ terms) <= 0:
        return weights
    # The programs also keep a ratio's denominator from being tiny, which the user did not ask for.
    best = compiled.best_alone(terms)
    return weights if compiled.violation(terms[best]) > 0 else (torch.arange(len(terms)) == best).double()


def without_units(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    """Squared errors as multiples of the best member's, since the program's tolerances suit sizes near one.

    Every form is scaled alike, which changes neither the weights nor the multipliers.
    """
    if any(rate.definition.name != "squared_error" for rate in compiled.rates):
        return terms
    errors = terms[:, : len(compiled.rates)].amax(1)
    return terms / (max(errors.min().item(), errors.max().item() / _WIDEST_RANGE) or 1.0)
