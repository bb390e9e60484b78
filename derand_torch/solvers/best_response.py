"""Column generation where the best member for given costs is known without training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derand_torch.progress import stage
from derand_torch.rates.cells import ROWS
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers import frank_wolfe
from derand_torch.solvers.base import by_constraint
from derand_torch.solvers.column_generation import lagrangian, price
from derand_torch.solvers.mixing import priced_mixture
from derand_torch.solvers.program import Program

FIRM = 1e3  # the price of exceeding a limit. A floor on precision can be worth hundreds

_MOST_ROUNDS = 1_000
_MOST_COUNTS = 2**24  # in all members' tables
_GOOD_ENOUGH = 1e-6  # how far from the best mixture's objective the search may stop

# From what each event costs in each cell, `[cells, events]`, to the cheapest member and its table of counts.
Responder = Callable[[Tensor], tuple[Tensor, Tensor]]


class Responses(NamedTuple):
    """One entry for each member. The first is the best without constraints."""

    parameters: Tensor
    terms: Tensor
    multipliers: Tensor  # those that it responds to, by constraint

    def with_member(self, parameters: Tensor, terms: Tensor) -> "Responses":
        """With one that was not found by prices."""
        new = (parameters, terms, torch.zeros_like(self.multipliers[0]))
        return Responses(*(torch.cat([own, more[None]]) for own, more in zip(self, new, strict=True)))


@stage("Searching for members")
def best_responses(
    compiled: CompiledProblem,
    row_counts: Tensor,
    respond: Responder,
    give: Tensor | None = None,
) -> Responses:
    """The members that the best mixture needs.

    A limit whose `give` is above 1 is that many times cheaper to exceed.
    """
    goal = compiled.goal
    limits = compiled.limits
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    size = compiled.goal_size
    is_curved = len(compiled.curved_rates) > 0
    settings: dict[str, Any] = {"elastic": give, "penalty": FIRM * size}
    program = Program(goal, limits, **settings)
    mixed = None

    def add(multipliers: Tensor, costs: Tensor | None = None) -> Tensor:
        parameters, table = respond(
            price(compiled, multipliers, row_counts, mixed) if costs is None else costs
        )
        terms = compiled.terms(table)
        found.append((parameters, terms, by_constraint(compiled, multipliers)))
        program.add(terms[None])
        return terms

    unconstrained = torch.cat([torch.ones(len(goal)) / len(goal), torch.zeros(len(limits))]).double()
    add(unconstrained)
    for sign in (1, -1):  # accept nobody, and everybody
        add(unconstrained, sign * torch.ones_like(row_counts[:, :ROWS]))
    centre = unconstrained
    for _ in range(min(_MOST_ROUNDS, _MOST_COUNTS // (2 * row_counts.numel()))):
        weights, _, duals = (
            priced_mixture(compiled, program.terms, **settings) if is_curved else program.solve()
        )
        mixed = weights @ program.terms
        of_terms = lagrangian(compiled, duals, mixed)
        gain = (program.terms @ of_terms).min() - add(duals) @ of_terms
        if gain < _GOOD_ENOUGH * size:
            break
        centre = centre.lerp(duals, 0.3)  # duals swing widely; a column from their average saves rounds
        add(centre)
    return _stacked(found)


def class_mean_responses(
    compiled: CompiledProblem, row_counts: Tensor, respond: Responder
) -> tuple[Responses, Tensor]:
    """Frank-Wolfe's members for a mean of the class accuracies, and their weights."""
    mean = compiled.problem.objective
    assert isinstance(mean, ClassMean)
    places = torch.tensor(compiled.class_rates)
    accuracy = torch.full((len(places),), 1 / len(places), dtype=torch.float64)
    found = []
    for round_ in range(1, frank_wolfe.MEMBERS + 1):
        of_terms = torch.zeros(2 * len(compiled.rates) + 1, dtype=torch.float64)
        of_terms[places] = -frank_wolfe.gradient(mean.name, accuracy, round_)
        parameters, table = respond(compiled.costs(of_terms, row_counts)[:, :ROWS])
        terms = compiled.terms(table)
        found.append((parameters, terms, terms.new_zeros(0)))
        accuracy = accuracy.lerp(compiled.values(terms)[places], 2 / (round_ + 1))
    return _stacked(found), frank_wolfe.step_weights(len(found))


def _stacked(found: list[tuple[Tensor, Tensor, Tensor]]) -> Responses:
    return Responses(*(torch.stack(column) for column in zip(*found, strict=True)))
