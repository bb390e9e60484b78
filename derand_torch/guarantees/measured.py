"""One model's decisions on some rows, and the bounds that they put on any formula of its rates."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.guarantees.means import FScore, Loss, Mean, Moments, Share, convolved, melded
from derand_torch.guarantees.units import cells_counted, unit_counts
from derand_torch.rates.basic import Case
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.counting import columns_in
from derand_torch.rates.expressions import Basic, Constraint, restricted
from derand_torch.rates.labels import HAS_LABEL, Labels
from derand_torch.rates.linear_forms import LinearForms
from derand_torch.solvers.rows import count_decisions

_MELDED = 12  # of one formula's forms. The others are further from its largest, and keep a wider bound.
_MOST_SHARES = 8  # in a form that is melded


class Measured:
    """Everything that a certificate is made from. A rate that needs labels counts the rows that have one.

    Attributes:
        counting: The problem as it is counted, with each rate that needs labels kept to labelled rows.
        means: What bounds each rate.
        sizes: `[rates]`, how many independent rows of equal weight each rate's rows are worth.
        bounded: Whether a row's loss has a bound. A cost has; a squared error is taken to be at most 1
            if the targets are in range.
    """

    def __init__(self, compiled: CompiledProblem, decisions: Tensor, labels: Labels) -> None:
        decisions = decisions.cpu()
        labels = labels.map(Tensor.cpu)
        self.compiled = compiled
        self.decisions = decisions
        self.labels = labels
        self.rows = labels.count()
        has_label = labels.attributes.get(HAS_LABEL)
        self.labelled_rows = self.rows if has_label is None else labels.count(has_label)
        in_range = compiled.output.bounded and bool(((labels.y >= 0) & (labels.y <= 1)).all())
        self.bounded = in_range or compiled.output.kind != "regression"
        self.is_weighted = labels.weight is not None and len(labels.weight[labels.weight > 0].unique()) > 1
        self.has_repeats = labels.key is not None and len(labels.key.unique()) < len(labels)

        self.counting = counting = compiled if has_label is None else _where_labelled(compiled)
        mass = labels.times.double() * (1 if labels.weight is None else labels.weight)
        self.table = count_decisions(decisions, counting, replace(labels, weight=mass))
        self.terms = counting.terms(self.table)

        is_plain = labels.weight is None and not self.has_repeats
        by_unit = np.array([not is_plain or is_loss(rate) for rate in compiled.rates])
        units = unit_counts(counting, decisions, labels, by_unit) if by_unit.any() else None
        self._support = units.below + units.perfect if units and self.has_repeats else cells_counted(counting)
        totals = torch.stack(counting.counts(self.table), dim=1).tolist()
        self.means: list[Mean] = []
        sizes = []
        estimated = compiled.estimated
        for index, rate in enumerate(compiled.rates):
            if estimated[index]:  # such rows bound nothing
                self.means.append(Share(Moments.of_rows(0, 0)))
                sizes.append(0.0)
                continue
            counts, times = units.of_rate(index) if units and by_unit[index] else (totals[index], None)
            mean, size = self._mean(rate, counts, times)
            self.means.append(mean)
            sizes.append(size)
        self.sizes = torch.tensor(sizes, dtype=torch.float64)
        if estimated.any():
            self.sizes[estimated] = counting.effective_rows(labels).nan_to_num(0.0)[estimated]

    def largest(self, forms: LinearForms, level: float) -> float:
        """An upper bound on the largest of `forms`.

        It is wrong only if the bound of the truly largest form is, so each form gets the whole `level`.
        """
        bounds = self._by_union(forms, level)
        return float(self._tightened(forms, bounds, bounds.argsort()[-_MELDED:], level).max())

    def least_largest(self, forms: LinearForms, level: float) -> float:
        """A lower bound on the largest of `forms`. Any form could be the wrong one, so they share `level`."""
        negated = LinearForms(forms.index, -forms.weight)
        level /= len(forms)
        bounds = self._by_union(negated, level)
        return -float(self._tightened(negated, bounds, bounds.argsort()[:_MELDED], level).min())

    def _by_union(self, forms: LinearForms, level: float) -> np.ndarray:
        """An upper bound on each form, from bounds on its rates that share `level`."""
        varies = is_rate(self.compiled, forms).numpy()
        weight = forms.weight.numpy()
        shares = np.broadcast_to(varies.sum(1, keepdims=True), varies.shape)
        # Many forms ask for the same end of the same rate.
        count = len(self.means)
        codes = (shares * count + forms.index.numpy()) * 2 + (weight > 0)
        asked, which = np.unique(codes[varies], return_inverse=True)
        found = []
        for code in asked.tolist():
            share, index = divmod(code // 2, count)
            mean = self.means[index]
            found.append(mean.most(level / share) if code % 2 else mean.least(level / share))
        ends = np.ones_like(weight)
        ends[varies] = np.array(found)[which]
        return (weight * ends).sum(1)

    def _tightened(
        self, forms: LinearForms, bounds: np.ndarray, chosen: np.ndarray, level: float
    ) -> np.ndarray:
        """`bounds`, with those of the `chosen` forms melded that are made of shares of separate units."""
        varies = is_rate(self.compiled, forms)
        constants = (forms.weight * ~varies).sum(1).numpy()
        pairs = {}
        for form in chosen.tolist():
            indices = forms.index[form, varies[form]].tolist()
            weights = forms.weight[form, varies[form]].tolist()
            shares = [mean for index in indices if isinstance(mean := self.means[index], Share)]
            if not 2 <= len(shares) == len(indices) <= _MOST_SHARES:
                continue
            if any(starmap(self._overlap, combinations(indices, 2))):
                continue
            first, second, *more = map(Share.reach, shares, weights)
            if more:
                bounds[form] = constants[form] + convolved([first, second, *more], level)
            else:
                pairs[form] = first, second
        if pairs:
            bounds[list(pairs)] = constants[list(pairs)] + melded(list(pairs.values()), level)
        return bounds

    def _overlap(self, first: int, second: int) -> bool:
        """Whether some unit may count in both rates. Cells of two partitions can always share a row."""
        compiled = self.compiled
        if len({compiled.cells.home(columns_in(compiled.rates[index])) for index in (first, second)}) > 1:
            return True
        starts = self._support.indptr
        own = (self._support.indices[starts[index] : starts[index + 1]] for index in (first, second))
        return bool(np.isin(*own).any())

    def _mean(self, rate: Basic, counts: Sequence[Any], times: np.ndarray | None) -> tuple[Mean, float]:
        """From a rate's three counts: totals of plain rows, or arrays for units that occur `times` each."""

        def moments_of(hits: Any, rows: Any) -> Moments:
            return (
                Moments.of_rows(round(hits), round(rows)) if times is None else Moments.of(hits, rows, times)
            )

        above, below, perfect = counts
        if rate.definition.binomial:
            moments = moments_of(above, below)
            return Share(moments), moments.size
        if is_loss(rate):
            moments = moments_of(above / rate.largest, below)
            return Loss(moments, self.bounded, rate.largest), moments.size
        beta = float(rate.arguments[0])
        hits = above / (1 + beta**2)
        positives = perfect / (1 + beta**2)
        wholes = [below - hits] if beta == 1 else [below - beta**2 * positives, positives]
        shares = [Share(moments_of(hits, whole)) for whole in wholes]
        return FScore(beta, shares), moments_of(hits, positives).size


def is_rate(compiled: CompiledProblem, forms: LinearForms) -> Tensor:
    """Which entries of `forms` weigh a rate, and not a constant."""
    return (forms.index >= 0) & (forms.index < len(compiled.rates)) & (forms.weight != 0)


def rates_in(compiled: CompiledProblem, forms: LinearForms) -> Tensor:
    return forms.index[is_rate(compiled, forms)].unique()


def is_loss(rate: Basic) -> bool:
    """Whether the rate is a mean of real numbers, and not made of counts."""
    return not (rate.definition.binomial or rate.definition.ratio)


def needs_labels(rate: Basic) -> bool:
    """Whether what a row counts depends on its label."""
    if rate.definition.regression:
        return is_loss(rate)
    classes = torch.arange(2)
    case = Case(classes[:, None], classes[None], 1, torch.zeros(2, 1))
    parts = (torch.as_tensor(part).expand(2, 2) for part in rate.definition.count(case, *rate.arguments))
    return any(not torch.equal(*part) for part in parts)


def uses_labels(constraint: Constraint) -> bool:
    return any(map(needs_labels, constraint.excess.leaves()))


def _where_labelled(compiled: CompiledProblem) -> CompiledProblem:
    rates = [restricted(rate, {HAS_LABEL: 1}) if needs_labels(rate) else rate for rate in compiled.rates]
    return compiled.rewritten(replace(compiled.linear, rates=rates), compiled.absent)
