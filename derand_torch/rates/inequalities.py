"""Turns a problem into forms that are linear in its basic rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from derand_torch.rates.basic import tpr
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.expressions import Basic, Constraint, Gap, Sum, Value
from derand_torch.rates.linear_forms import ONE, Expander, LinearForm, LinearForms
from derand_torch.rates.problem import Problem, expressions_of

LEAST_ACCEPTED = 0.01  # of the positives: a precision bound may not be met by accepting nobody


@dataclass(frozen=True)
class Inequalities:
    rates: list[Basic]
    class_rates: list[int]  # each class's accuracy, if the objective is a mean of those
    goal: LinearForms
    limits: LinearForms
    owner: Tensor  # [limits]: the constraint that each comes from
    stated: slice  # the limits that the user wrote; the rest keep denominators above zero
    differences: LinearForms  # between the rates that a limit compares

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
    class_rates = []
    if isinstance(problem.objective, ClassMean):
        class_rates = [expander.number(tpr(label=label)) for label in classes]
        goal = _stand_in(problem.objective, class_rates) if problem.constraints else []
    else:
        goal = expander.expand(problem.objective, -1.0 if problem.maximize else 1.0)
    expanded = [
        expander.bounded_gap(each.excess) or expander.expand(each.excess) for each in problem.constraints
    ]
    rates = list(expander.index)

    is_ratio = torch.tensor([*(rate.definition.ratio for rate in rates), False])  # by term; the last is ONE
    parts = [
        forms if isinstance(forms, LinearForms) else LinearForms.of([_row(form, rates) for form in forms])
        for forms in expanded
    ]
    guards: dict[int, int] = {}
    for owner, forms in enumerate(parts):
        numerators = forms.index[forms.index < len(rates)].unique()
        guards |= dict.fromkeys((numerators[is_ratio[numerators]] + len(rates)).tolist(), owner)
    owners = torch.arange(len(parts)).repeat_interleave(torch.tensor(list(map(len, parts)), dtype=torch.long))
    return Inequalities(
        rates,
        class_rates,
        goal=LinearForms.of([weights | {ONE: constant} for weights, constant in goal]),
        limits=LinearForms.join(
            [*parts, LinearForms.of([{term: -1.0, ONE: LEAST_ACCEPTED} for term in guards])]
        ),
        owner=torch.cat([owners, torch.tensor(list(guards.values()), dtype=torch.long)]),
        stated=slice(len(owners)),
        differences=LinearForms.join(
            [LinearForms.of([]), *map(partial(_differences, expander), problem.constraints, parts)]
        ),
    )


def _stand_in(mean: ClassMean, class_rates: list[int]) -> list[LinearForm]:
    """The worst class is the largest of some forms. Any other mean gets one, which its tangent replaces."""
    if mean.name == "worst_class":
        return [({rate: -1.0}, 0.0) for rate in class_rates]
    return [(dict.fromkeys(class_rates, -1 / len(class_rates)), 0.0)]


def _row(form: LinearForm, rates: Sequence[Basic]) -> dict[int, float]:
    """A form's weights by term. A bound on one ratio is multiplied through by its denominator."""
    weights, constant = form
    match list(weights):
        case [rate] if rates[rate].definition.ratio:
            return weights | {len(rates) + rate: constant}
    return weights | {ONE: constant}


def _differences(expander: Expander, constraint: Constraint, forms: LinearForms) -> LinearForms:
    """Between the two rates that each of its `forms` sets against each other, or a gap's two formulas."""
    match Sum.of(constraint.excess).terms:
        case ((_, Gap(rate=Sum()) as gap),):
            return LinearForms.of([weights for weights, _ in expander.expand(replace(gap, factor=1.0))])
    is_rate = (forms.index >= 0) & (forms.index < len(expander.index))
    signs = forms.weight.sign() * is_rate
    are_two = (is_rate.sum(1) == 2) & (signs.abs().sum(1) == 2) & (signs.sum(1) == 0)
    return LinearForms(forms.index[are_two, :2], signs[are_two, :2])
