"""Turns a problem into rows that are linear in the terms of its basic rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.basic import tpr
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.expressions import Basic, Constraint, Value
from derand_torch.rates.linear_forms import ONE, Expander, LinearForm, LinearForms
from derand_torch.rates.problem import Problem, expressions_of

_LEAST_ACCEPTED = 0.01  # of the positives: a precision bound may not be met by accepting nobody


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
    expanded = [
        expander.bounded_gap(each.excess) or expander.expand(each.excess) for each in problem.constraints
    ]
    rates = list(expander.index)

    parts = []
    pairs = []
    guards: dict[int, int] = {}
    for owner, forms in enumerate(expanded):
        if isinstance(forms, LinearForms):
            parts.append(forms)
            pairs.append(forms.index[:, :2])
            continue
        rows = [_row(form, rates, problem.constraints[owner]) for form in forms]
        parts.append(LinearForms.of(rows))
        pairs.append(_compared(forms))
        guards |= {term: owner for row in rows for term in row if term >= len(rates)}
    owners = torch.arange(len(parts)).repeat_interleave(torch.tensor(list(map(len, parts)), dtype=torch.long))
    return Inequalities(
        rates,
        class_rates,
        goal=LinearForms.of([weights | {ONE: constant} for weights, constant in goal]),
        limits=LinearForms.join(
            [*parts, LinearForms.of([{term: -1.0, ONE: _LEAST_ACCEPTED} for term in guards])]
        ),
        owner=torch.cat([owners, torch.tensor(list(guards.values()), dtype=torch.long)]),
        stated=slice(len(owners)),
        pairs=torch.cat([_compared([]), *pairs]),
    )


def _row(form: LinearForm, rates: Sequence[Basic], constraint: Constraint) -> dict[int, float]:
    """A form's weights by term. A bound on a ratio is multiplied through by its denominator."""
    weights, constant = form
    ratios = [i for i in weights if rates[i].definition.ratio]
    if ratios and len(weights) > 1:
        raise DerandError(
            f"In {constraint}: {rates[ratios[0]].definition.name}() can be "
            "compared only with a number. Give each group a bound of its own."
        )
    return weights | {len(rates) + ratios[0] if ratios else ONE: constant}


def _compared(forms: Sequence[LinearForm]) -> Tensor:
    """The pairs of rates that these forms set against each other."""
    pairs = [list(own) for own, _ in forms if len(own) == 2 and min(own.values()) < 0 < max(own.values())]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2)
