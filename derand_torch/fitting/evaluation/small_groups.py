"""What the user should hear about groups that have too few rows for a constraint."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import Basic, spell
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import rates_of
from derand_torch.solvers.rows import count_model
from derand_torch.strategies.base import FitData

_NOTICEABLE = 0.04  # a standard error; smaller ones are the ordinary business of the certificate
_USEFUL_SLACK = 0.6
_MOST_NOTES = 3
_TIE = 1e-12


class _Weakest(NamedTuple):
    """A constraint's noisiest inequality."""

    error: float
    slack: float
    rate: Basic  # the one with the fewest rows
    rows: str  # those, in words
    unit: float = 1.0  # the excess that a change of one makes, in a limit that is read as a ratio


def unsupported(compiled: CompiledProblem, labels: Labels, terms: Tensor) -> Iterator[str]:
    """For the constraints whose slack is lost in the sampling error of a model that is near their limit."""
    weakest = _weakest(compiled, labels, terms)
    excess = compiled.figures(terms).excess
    lost = [
        (index, each)
        for index, each in weakest.items()
        if each.error > max(each.slack, _NOTICEABLE) and excess[index] > -2 * each.error
    ]
    for index, each in sorted(lost, key=lambda pair: -pair[1].error)[:_MOST_NOTES]:
        error = each.error / each.unit
        supported = math.ceil(200 * error) / 100
        moved, room = "it", f"a slack of about {supported:g}"
        if ratio := compiled.ratio_limits.get(index):
            moved = "the ratio"
            room = f"a ratio of about {1 - supported if ratio.relation == '>=' else 1 + supported:.2f}"
        more = "merge that group with a larger one in your data" if each.rate.where else "bring more rows"
        remedy = f"These rows can support {room}. Ask for that, or {more}."
        if supported > _USEFUL_SLACK:
            remedy = f"These rows can support no useful slack. Drop the constraint, or {more}."
        yield (
            f"{compiled.problem.constraints[index]} rests on {each.rows}, so chance alone moves {moved} by "
            f"about {error:.2f}. {remedy}{_leaving_out(compiled, each.rate)}"
        )


def _leaving_out(compiled: CompiledProblem, rate: Basic) -> str:
    """The `min_group` that drops this rate, if any. It keeps rates that are written out, and two groups."""
    if rate in set(rates_of(compiled.problem)):
        return ""
    for name, value in rate.where:
        sizes = compiled.groups[name].compared if name in compiled.groups else {}
        if value in sizes and sum(rows > sizes[value] for rows in sizes.values()) > 1:
            return f" task.min_group={sizes[value] + 1} (in Python, min_group=) leaves that group out."
    return ""


def left_unmet(models: Mapping[str, Deterministic], data: FitData, seen: FitData) -> Iterator[str]:
    """For a model that meets a constraint on the smoothed rates `seen`, and misses it on the counted ones."""
    compiled, as_seen = (each.require_compiled("Smoothing") for each in (data, seen))
    rows = data.counted_rows or data.rows
    name, model = list(models.items())[-1]  # the one that stands for a run
    counted = compiled.terms(count_model(model, compiled, rows))
    if compiled.violation(counted) <= 0:
        return
    figures = compiled.figures(counted)
    excess = figures.excess
    smoothed = as_seen.figures(as_seen.terms(count_model(model, as_seen, seen.rows))).excess
    weakest = _weakest(compiled, rows.labels, counted)
    for index in ((excess > 0) & (smoothed < excess - 1e-9)).nonzero()[:_MOST_NOTES, 0].tolist():
        how = "on purpose" if smoothed[index] <= 0 else "partly on purpose"
        yield (
            f"{name} exceeds {compiled.problem.constraints[index]} {compiled.miss(figures, index, 3)} on "
            f"the rows that it was fitted to, {how}. It rests on {weakest[index].rows}, and fitting their "
            "noise would make it worse on new rows. To meet it as counted, set task.smoothing=false "
            "(in Python, smoothing=False)."
        )


def _weakest(compiled: CompiledProblem, labels: Labels, terms: Tensor) -> dict[int, _Weakest]:
    """By the index of the constraint. Errors are binomial, on Kish's effective number of rows."""
    limits = compiled.limits[compiled.stated]
    rows = compiled.counts(compiled.row_counts(replace(labels, weight=None))).perfect
    effective = compiled.effective_rows(labels)
    # Pulled towards a half, since two hits in two rows do not show a rate that is certain.
    rate = (compiled.values(terms).nan_to_num(0.5).clamp(0, 1) * effective + 2) / (effective + 4)
    is_share = torch.tensor([each.definition.binomial for each in compiled.rates])
    variance = (rate * (1 - rate) / effective * is_share).nan_to_num(0.0, 0.0)
    is_rate = (limits.index >= 0) & (limits.index < len(compiled.rates))
    index = limits.index * is_rate
    parts = variance[index] * limits.weight.square() * is_rate
    # Only where rates are compared is the constant a slack.
    slack = -(limits.weight * ~is_rate).sum(1) * (is_rate.sum(1) > 1)
    errors = parts.sum(1).sqrt()
    # Among rates without a binomial error, such as F-scores, the one with the fewest rows is the weakest.
    parts += _TIE * (1 / effective).nan_to_num(0.0, 0.0)[index] * is_rate
    owner = compiled.owner[compiled.stated]
    found = {}
    for constraint in owner.unique().tolist():
        form = torch.where(owner == constraint, parts.sum(1), -1).argmax()
        fewest = int(index[form, parts[form].argmax()])
        own = compiled.rates[fewest]
        where = " and ".join(f"{name}={spell(value)}" for name, value in own.where)
        count = round(rows[fewest].item())
        kind = own.definition.needs.removesuffix("s") if count == 1 else own.definition.needs
        words = f"{count:,} {kind}{where and f' with {where}'}"
        found[constraint] = _Weakest(errors[form].item(), slack[form].item(), own, words)
        if ratio := compiled.ratio_limits.get(constraint):
            weight = limits.weight[form] * (1 if ratio.relation == ">=" else -1)
            unit = (weight.max() * rate[index[form, weight.argmax()]]).item() / ratio.limit
            found[constraint] = found[constraint]._replace(slack=abs(1 - ratio.limit) * unit, unit=unit)
    return found
