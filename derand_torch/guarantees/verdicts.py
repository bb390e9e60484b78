"""What some rows say about one model: an interval on every rate, and a verdict on every constraint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Literal

import torch

from derand_torch.guarantees.measured import Measured, is_loss, rates_in, uses_labels
from derand_torch.guarantees.ratio_bounds import ratio_bounds
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.compiled import Figures
from derand_torch.rates.expressions import Abs, Basic, Constraint, Gap, Rate, Sum, Value
from derand_torch.rates.linear_forms import LinearForms

Verdict = Literal["holds", "fails", "not enough data", "estimated"]


@dataclass(frozen=True)
class Interval:
    """A quantity's `value` on the rows, and the range of its true value. None is unknown, or unbounded."""

    name: str
    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class RateInterval(Interval):
    rate: str  # such as "tpr"
    where: dict[str, Value]
    rows: int
    weighted: float | None = None  # with group probabilities, the estimate that weights rows by them


@dataclass(frozen=True)
class Check(Interval):
    """The constraint `name`, read as `quantity` `relation` `limit`. The interval is the quantity's."""

    quantity: str
    relation: str
    limit: float
    proven: float | None  # the tightest limit that would hold; None where the rows prove no limit
    verdict: Verdict
    confidence: float
    rows: int  # behind the constraint's rate that has the fewest
    rows_needed: int | None  # an estimate of all the rows that a verdict would take, if the value stayed
    rests_on: str
    judged_on: int  # the rows that can answer it: those with a label, if it needs one
    as_ratio: "Check | None" = None  # the same check, where it reads as a bound on a ratio
    weighted: float | None = None  # as for a rate

    @property
    def is_broken(self) -> bool:
        """Whether it fails, or the whole interval of its estimate is beyond the limit."""
        check = self.shown
        if self.verdict != "estimated" or check.low is None or check.high is None:
            return self.verdict == "fails"
        return check.low > check.limit if check.relation == "<=" else check.high < check.limit

    @property
    def shown(self) -> "Check":
        """As people read it."""
        return self.as_ratio or self

    @property
    def proven_limit(self) -> str:
        """Such as "at most 0.0701". It is rounded outwards, so that it stays true."""
        if self.proven is None:
            return "no limit"
        side, rounding = ("most", ROUND_CEILING) if self.relation == "<=" else ("least", ROUND_FLOOR)
        return f"at {side} {float(Context(3, rounding).create_decimal(f'{self.proven:.12f}')):g}"

    @property
    def proof(self) -> str:
        """Such as "at most 0.0701, with 95% confidence", or why nothing is proven."""
        if self.proven is not None:
            return f"{self.proven_limit}, with {100 * self.confidence:g}% confidence"
        if self.verdict == "estimated" and None not in (self.value, self.weighted):
            return f"estimated at {self.value:.4f} by the slope, and at {self.weighted:.4f} by weighting rows"
        if not self.rows:
            return "not proven, as a rate has no rows"
        return f"not proven, as {'the squared error' if 'squared_error(' in self.name else 'it'} has no bound"


@dataclass(frozen=True)
class Assessment:
    """The constraints' intervals hold all at once. Each other interval, and each `proven`, stands alone."""

    verdict: Verdict
    constraints: list[Check]
    objective: Interval
    rates: list[RateInterval]

    @property
    def is_broken(self) -> bool:
        return any(check.is_broken for check in self.constraints)


def known(number: float) -> float | None:
    return number if math.isfinite(number) else None


def assess(measured: Measured, confidence: float, level: float) -> Assessment:
    """`level` is 1 − `confidence`, less the price of any selection."""
    compiled = measured.compiled
    figures = compiled.figures(measured.terms)
    checks = [
        _check(index, figures, measured, confidence, level)
        for index in range(len(compiled.problem.constraints))
    ]
    rates = list(_rate_intervals(measured, figures, level))
    return Assessment(overall(checks), checks, _objective(measured, figures, level), rates)


def proven_excess(measured: Measured, forms: LinearForms, level: float) -> float:
    """A constraint with these `forms` holds if this is at most zero: never, if a rate has no rows."""
    has_rows = measured.sizes[rates_in(measured.compiled, forms)].all()
    return measured.largest(forms, level) if has_rows else math.inf


def as_limit(constraint: Constraint) -> tuple[Rate, float, int]:
    """The quantity that it limits, the limit, and the sign: quantity = limit + sign · excess."""
    right = Sum.of(constraint.right)
    quantity, limit = (constraint.left - right, 0.0) if right.terms else (constraint.left, right.constant)
    return quantity, limit, 1 if constraint.relation == "<=" else -1


def roughly(count: float) -> int:
    """
    >>> roughly(123_456.7)
    120000
    """
    return round(float(f"{count:.2g}"))


def _check(index: int, figures: Figures, measured: Measured, confidence: float, level: float) -> Check:
    """The constraint is that the largest of its forms is at most zero.

    A wrong "holds" for all constraints needs one for a broken constraint, so each gets the whole `level`. A
    wrong "fails" for any of them is a wrong "fails" for all, so that rests on intervals which share it.
    """
    compiled = measured.compiled
    constraint = compiled.problem.constraints[index]
    forms = compiled.stated_by(index)
    excess = figures.excess[index].item()
    rates = rates_in(compiled, forms)
    fewest = min(measured.sizes[rates].tolist(), default=measured.rows)
    tail = level / (2 * len(compiled.problem.constraints))
    least = measured.least_largest(forms, tail)
    most = measured.largest(forms, tail)
    proven = proven_excess(measured, forms, level)
    verdict: Verdict = "holds" if proven <= 0 else "fails" if least > 0 else "not enough data"
    needed = None
    if verdict == "not enough data" and excess and fewest:
        # A bound narrows with the root of the rows, and it must come back to the limit.
        needed = known(measured.rows * ((proven if excess < 0 else least) / excess - 1) ** 2)
    quantity, limit, sign = as_limit(constraint)
    low, high = sorted(limit + sign * end for end in (least, most))
    check = Check(
        name=str(constraint),
        value=known(limit + sign * excess),
        low=known(max(low, _floor(quantity))),
        high=known(high),
        quantity=str(quantity),
        relation=constraint.relation,
        limit=limit,
        proven=known(limit + sign * proven),
        verdict=verdict,
        confidence=confidence,
        rows=round(fewest),
        rows_needed=None if needed is None else roughly(needed),
        rests_on=" and ".join(sorted({_tails(rate, measured) for rate in constraint.excess.leaves()}))
        + (", melded for rates of separate rows, else under a union bound" if len(rates) > 1 else ""),
        judged_on=measured.labelled_rows if uses_labels(constraint) else measured.rows,
    )
    if (ratio := compiled.ratio_limits.get(index)) is None:
        return check
    bounds = ratio_bounds(measured, forms, ratio.relation, level, tail)
    as_ratio = replace(
        check,
        value=known(figures.ratios[index].item()),
        low=known(bounds.low),
        high=known(bounds.high),
        quantity=ratio.in_words(compiled.classes),
        relation=ratio.relation,
        limit=ratio.limit,
        proven=None if check.proven is None else known(bounds.proven),
    )
    return replace(check, as_ratio=as_ratio)


def _objective(measured: Measured, figures: Figures, level: float) -> Interval:
    compiled = measured.compiled
    objective = compiled.problem.objective
    if isinstance(objective, ClassMean):  # each mean rises with every class's accuracy
        classes = [measured.means[index] for index in compiled.class_rates]
        tail = level / (2 * len(classes))
        corners = torch.tensor([(each.least(tail), each.most(tail)) for each in classes], dtype=torch.float64)
        low, high = MEANS[objective.name](corners.T).tolist()
    else:
        sign = -1 if compiled.problem.maximize else 1
        ends = measured.least_largest(compiled.goal, level / 2), measured.largest(compiled.goal, level / 2)
        low, high = sorted(sign * end for end in ends)
    return Interval(str(objective), known(figures.objective), known(max(low, _floor(objective))), known(high))


def _rate_intervals(measured: Measured, figures: Figures, level: float) -> Iterator[RateInterval]:
    columns = measured.compiled.rates, measured.means, figures.rates.tolist(), measured.sizes.tolist()
    for rate, mean, value, rows in zip(*columns, strict=True):
        ends = mean.least(level / 2), known(mean.most(level / 2))
        yield RateInterval(
            str(rate), known(value), *ends, rate.definition.name, dict(rate.where), round(rows)
        )


def _floor(quantity: Rate) -> float:
    """A gap's forms can all reach below zero, though never at the same time."""
    is_size = isinstance(quantity, Abs) or (isinstance(quantity, Gap) and quantity.factor >= 1)
    return 0.0 if is_size else -math.inf


def _tails(rate: Basic, measured: Measured) -> str:
    if is_loss(rate):
        return "a betting bound" if measured.bounded else "no bound on the squared error"
    if measured.is_weighted or measured.has_repeats:
        return "beta tails matched to the weights and keys"
    return "exact binomial tails (Clopper-Pearson)"


def overall(checks: list[Check]) -> Verdict:
    verdicts = {check.verdict for check in checks}
    gravest_first: list[Verdict] = ["fails", "estimated", "not enough data"]
    return next((each for each in gravest_first if each in verdicts), "holds")
