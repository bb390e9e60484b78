"""What some rows say about one model: an interval on every rate, and a verdict on every constraint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from derand_torch.guarantees.intervals import Sample, form_ends, is_rate, per_constraint, rates_in
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import Abs, Basic, Constraint, Gap, Rate, Sum, Value

Verdict = Literal["holds", "fails", "not enough data"]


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


@dataclass(frozen=True)
class Check(Interval):
    """The constraint `name`, read as `quantity` `relation` `limit`. The interval is the quantity's."""

    quantity: str
    relation: str
    limit: float
    verdict: Verdict
    confidence: float
    rows: int  # behind the constraint's rate that has the fewest
    rows_needed: int | None  # an estimate of all the rows that a verdict would take, if the value stayed
    rests_on: str


@dataclass(frozen=True)
class Assessment:
    """The constraints' intervals hold all at once. The objective's is a statement of its own."""

    verdict: Verdict
    constraints: list[Check]
    objective: Interval
    rates: list[RateInterval]


def known(number: float) -> float | None:
    return number if math.isfinite(number) else None


def assess(sample: Sample, table: Tensor, confidence: float, level: float) -> Assessment:
    """`level` is shared equally by the rates. It is 1 − `confidence`, less the price of any selection."""
    compiled = sample.compiled
    figures = compiled.figures(compiled.terms(table))
    stated = compiled.limits[compiled.stated]
    mean = compiled.problem.objective if isinstance(compiled.problem.objective, ClassMean) else None
    constrained = rates_in(compiled, stated)
    of_goal = torch.tensor(compiled.class_rates) if mean else rates_in(compiled, compiled.goal)

    low, high = sample.ends(table, level / max(1, len(of_goal)))
    if mean:  # each mean rises with every class's accuracy
        ends = [MEANS[mean.name](end[of_goal]).item() for end in (low, high)]
    else:
        sign = -1 if compiled.problem.maximize else 1
        ends = sorted(sign * end.max().item() for end in form_ends(compiled, compiled.goal, low, high))
    ends[0] = max(ends[0], _floor(compiled.problem.objective))
    objective = Interval(str(compiled.problem.objective), *map(known, (figures.objective, *ends)))

    for end, shared in zip((low, high), sample.ends(table, level / max(1, len(constrained))), strict=True):
        end[constrained] = shared[constrained]
    sizes = _sizes(sample, table)
    least, most = (per_constraint(compiled, end) for end in form_ends(compiled, stated, low, high))
    varies = is_rate(compiled, stated)
    fewest = -per_constraint(
        compiled, torch.where(varies, -sizes[stated.index * varies], -sample.rows).amax(1)
    )
    columns = torch.stack([figures.excess, least, most, fewest], dim=1).tolist()
    checks = [
        _check(constraint, sample, confidence, *numbers)
        for constraint, numbers in zip(compiled.problem.constraints, columns, strict=True)
    ]
    rates = list(_rate_intervals(compiled, torch.stack([figures.rates, low, high, sizes], dim=1)))
    return Assessment(_overall(checks), checks, objective, rates)


def _sizes(sample: Sample, table: Tensor) -> Tensor:
    """The rows behind each rate. An F-score's denominator is no count of rows, so it gets the positives."""
    _, below, perfect = sample.compiled.counts(table)
    for index, rate in enumerate(sample.compiled.rates):
        if rate.definition.ratio and not rate.definition.binomial:
            below[index] = perfect[index] / (1 + float(rate.arguments[0]) ** 2)
    return below * sample.worth


def _rate_intervals(compiled: CompiledProblem, numbers: Tensor) -> Iterator[RateInterval]:
    for rate, (value, low, high, rows) in zip(compiled.rates, numbers.tolist(), strict=True):
        yield RateInterval(
            str(rate), known(value), low, known(high), rate.definition.name, dict(rate.where), round(rows)
        )


def _check(
    constraint: Constraint,
    sample: Sample,
    confidence: float,
    excess: float,
    least: float,
    most: float,
    fewest: float,
) -> Check:
    verdict: Verdict = "holds" if most <= 0 else "fails" if least > 0 else "not enough data"
    needed = None
    if verdict == "not enough data" and excess and fewest:
        # An interval narrows with the root of the rows, and its end must come back to the limit.
        needed = known(sample.rows * ((most if excess < 0 else least) / excess - 1) ** 2)
    right = Sum.of(constraint.right)
    quantity, limit = (constraint.left - right, 0.0) if right.terms else (constraint.left, right.constant)
    sign = 1 if constraint.relation == "<=" else -1
    low, high = sorted(limit + sign * end for end in (least, most))
    return Check(
        name=str(constraint),
        value=known(limit + sign * excess),
        low=known(max(low, _floor(quantity))),
        high=known(high),
        quantity=str(quantity),
        relation=constraint.relation,
        limit=limit,
        verdict=verdict,
        confidence=confidence,
        rows=round(fewest),
        rows_needed=None if needed is None else roughly(needed),
        rests_on=" and ".join(sorted({_tails(rate, sample) for rate in constraint.excess.leaves()}))
        + ", with a union bound over the constrained rates",
    )


def roughly(count: float) -> int:
    """
    >>> roughly(123_456.7)
    120000
    """
    return round(float(f"{count:.2g}"))


def _floor(quantity: Rate) -> float:
    """A gap's forms can all reach below zero, though never at the same time."""
    return (
        0.0
        if isinstance(quantity, Abs) or (isinstance(quantity, Gap) and quantity.factor >= 1)
        else -math.inf
    )


def _tails(rate: Basic, sample: Sample) -> str:
    if rate.definition.binomial or rate.definition.ratio:
        return "exact binomial tails (Clopper-Pearson)"
    return "Hoeffding's inequality" if sample.bounded else "no bound on the squared error"


def _overall(checks: list[Check]) -> Verdict:
    verdicts = {check.verdict for check in checks}
    return "fails" if "fails" in verdicts else "holds" if verdicts <= {"holds"} else "not enough data"
