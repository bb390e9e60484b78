"""Column generation where the best member for given costs is known without training."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.column_generation import PENALTY, price
from derand_torch.solvers.mixing import mix

_MOST_ROUNDS = 1_000
_GOOD_ENOUGH = 1e-6  # how far from the best mixture's objective the search may stop

# From what each event costs in each cell, `[cells, events]`, to the cheapest member and its table of counts.
Responder = Callable[[Tensor], tuple[Tensor, Tensor]]


class Responses(NamedTuple):
    """One entry for each member. The first is the best without constraints."""

    parameters: Tensor
    terms: Tensor
    multipliers: Tensor  # those that it responds to, of the goal and then of the limits


def best_responses(compiled: CompiledProblem, row_counts: Tensor, respond: Responder) -> Responses:
    """The members that the best mixture needs."""
    goal = compiled.goal
    limits = compiled.limits
    found: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(multipliers: Tensor, costs: Tensor | None = None) -> Tensor:
        parameters, table = respond(price(compiled, multipliers, row_counts) if costs is None else costs)
        terms = compiled.terms(table)
        found.append((parameters, terms, multipliers))
        return terms

    unconstrained = torch.cat([torch.ones(len(goal)) / len(goal), torch.zeros(len(limits))]).double()
    add(unconstrained)
    for sign in (1, -1):  # accept nobody, and everybody
        add(unconstrained, sign * torch.ones_like(row_counts[:, :ROWS]))
    centre = unconstrained
    for _ in range(_MOST_ROUNDS):
        terms = torch.stack([terms for _, terms, _ in found])
        weights, _, duals = mix(terms, goal, limits, penalty=PENALTY)
        saving = weights @ terms - add(duals)
        if duals @ torch.cat([goal(saving), limits(saving)]) < _GOOD_ENOUGH:
            break
        centre = centre.lerp(duals, 0.3)  # duals swing widely; a column from their average saves rounds
        add(centre)
    return Responses(*(torch.stack(column) for column in zip(*found, strict=True)))
