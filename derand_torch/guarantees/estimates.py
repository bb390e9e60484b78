"""The figures of groups that are known only as probabilities. They are estimates, and prove nothing."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.guarantees.measured import Measured, rates_in
from derand_torch.guarantees.units import count_covariance
from derand_torch.guarantees.verdicts import Assessment, Check, Interval, as_limit, known, overall

_DRAWS = 2_000
_METHOD = "the slope of the decisions on the group probabilities, with a normal approximation"


def with_estimates(assessment: Assessment, measured: Measured, level: float) -> Assessment:
    """Every figure that needs the groups gets the interval of its estimate, and no proof."""
    compiled = measured.compiled
    is_estimated = compiled.estimated
    if not is_estimated.any():
        return assessment
    terms = torch.cat([measured.terms[None], _resampled(measured)])
    weighted = measured.counting.by_weighting().terms(measured.table)
    tail = level / max(1, len(assessment.constraints))

    checks = list(assessment.constraints)
    excesses, other = map(compiled.excess_by_constraint, (terms, weighted))
    ratios, other_ratios = map(compiled.ratio_by_constraint, (terms, weighted))
    for index, check in enumerate(checks):
        if is_estimated[rates_in(compiled, compiled.stated_by(index))].any():
            _, limit, sign = as_limit(compiled.problem.constraints[index])
            check = _estimated(check, limit + sign * excesses[:, index], limit + sign * other[index], tail)
            as_ratio = check.as_ratio and _estimated(
                check.as_ratio, ratios[:, index], other_ratios[index], tail
            )
            checks[index] = replace(check, as_ratio=as_ratio)

    rates = list(assessment.rates)
    values, other = map(compiled.values, (terms, weighted))
    for index in is_estimated.nonzero()[:, 0].tolist():
        ends = _ends(rates[index], values[:, index], level)
        rates[index] = replace(rates[index], **ends, weighted=known(other[index].item()))

    objective = assessment.objective
    if is_estimated[rates_in(compiled, compiled.goal)].any():
        objective = replace(objective, **_ends(objective, compiled.loss(terms), level))
    return Assessment(overall(checks), checks, objective, rates)


def _estimated(check: Check, draws: Tensor, weighted: Tensor, level: float) -> Check:
    return replace(
        check,
        **_ends(check, draws, level),
        weighted=known(weighted.item()),
        verdict="estimated",
        proven=None,
        rows_needed=None,
        rests_on=_METHOD,
    )


def _ends(interval: Interval, draws: Tensor, level: float) -> dict[str, Any]:
    """Symmetric about the first draw, since a gap is biased upward and percentiles would double that."""
    if interval.value is None:
        return {"low": None, "high": None}
    reach = (
        (draws[1:] - draws[0]).abs().nan_to_num(torch.inf).quantile(1 - level, interpolation="higher").item()
    )
    floor = 0.0 if interval.low == 0 and interval.value >= 0 else -np.inf
    return {"low": known(max(floor, interval.value - reach)), "high": known(interval.value + reach)}


def _resampled(measured: Measured) -> Tensor:
    """The terms that other rows of the same population might give: `[draws, terms]`."""
    counting = measured.counting
    variances, axes = np.linalg.eigh(count_covariance(counting, measured.decisions, measured.labels))
    root = axes * np.sqrt(variances.clip(min=0)) @ axes.T
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((_DRAWS, len(root))) @ root)
    above, below, perfect = (torch.cat(counting.counts(measured.table)) + noise).chunk(3, dim=1)
    return torch.cat([above / perfect, below / perfect, torch.ones(_DRAWS, 1)], dim=1)
