"""Turns a problem into rows that are linear in the terms of its basic rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.basic import tpr
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.expressions import Basic, Value
from derand_torch.rates.linear_forms import Expander, LinearForms
from derand_torch.rates.problem import Problem, expressions_of

_LEAST_ACCEPTED = 0.01  # of the positives: a precision bound may not be met by accepting nobody
_ONE = -1  # the term that is always one


@dataclass(frozen=True)
class Inequalities:
    rates: list[Basic]
    class_rates: list[int]  # each class's accuracy, if the objective is a mean of those
    goal: LinearForms
    limits: LinearForms
    owner: Tensor  # [limits]: the constraint that each comes from
    stated: slice  # the limits that the user wrote; the rest keep denominators above zero
    pairs: Tensor  # [pairs, 2]: the rates that a limit compares

    def without(self, absent: Tensor) -> "Inequalities":
        """Without the forms that weigh any of the rates marked in `absent`. The rates keep their places."""
        of_terms = torch.cat([absent, absent, absent.new_zeros(1)])
        kept = ~of_terms[self.limits.index].any(1)
        return replace(
            self,
            goal=self.goal[~of_terms[self.goal.index].any(1)],
            limits=self.limits[kept],
            owner=self.owner[kept],
            stated=slice(int(kept[self.stated].sum())),
        )


def inequalities(
    problem: Problem, groups: Mapping[str, Sequence[Value]], classes: Sequence[Value]
) -> Inequalities:
    expander = Expander(groups, classes)
    expander.check_size(expressions_of(problem))
    goal = []
    class_rates = []
    if isinstance(problem.objective, ClassMean):
        class_rates = [expander.number(tpr(label=label)) for label in classes]
    else:
        goal = expander.expand(problem.objective, -1.0 if problem.maximize else 1.0)
    expanded = [expander.expand(constraint.excess) for constraint in problem.constraints]
    rates = list(expander.index)

    rows = []
    owners = []
    guards = {}
    pairs = []
    for owner, forms in enumerate(expanded):
        for weights, constant in forms:
            constant_term = _ONE
            if ratios := [i for i in weights if rates[i].definition.ratio]:
                if len(weights) > 1:
                    raise DerandError(
                        f"In {problem.constraints[owner]}: {rates[ratios[0]].definition.name}() can be "
                        "compared only with a number. Give each group a bound of its own."
                    )
                constant_term = len(rates) + ratios[0]  # cross-multiplied by the denominator
                guards[constant_term] = owner
            rows.append(weights | {constant_term: constant})
            owners.append(owner)
            if len(weights) == 2 and min(weights.values()) < 0 < max(weights.values()):
                pairs.append(list(weights))
    return Inequalities(
        rates,
        class_rates,
        goal=LinearForms.of([weights | {_ONE: constant} for weights, constant in goal]),
        limits=LinearForms.of(rows + [{term: -1.0, _ONE: _LEAST_ACCEPTED} for term in guards]),
        owner=torch.tensor([*owners, *guards.values()], dtype=torch.long),
        stated=slice(len(rows)),
        pairs=torch.tensor(pairs, dtype=torch.long).view(-1, 2),
    )
