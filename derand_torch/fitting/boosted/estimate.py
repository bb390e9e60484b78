"""The problem as it is expected to stand on new rows, for members whose trees have seen the training rows.

Trees flatter their own rows, and a rate that is counted on few rows is mostly chance. So the members are
judged on three copies of the training rows:

1. As the model scores them. Here the limits must hold, wherever a rate has enough rows to be counted.
2. Scored out of fold, and smoothed. Here the limits should hold too, unless that costs too much.
3. With each label in the share that the model gives it. The objective is measured here, free of the
   labels' noise. Where that is not possible, it is measured on the second.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.fitting.boosted.smoothing import TRUSTED_ROWS, row_weights
from derand_torch.rates import held_out
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import constants
from derand_torch.solvers.best_response import FIRM
from derand_torch.solvers.ensemble import Ensemble, Margins
from derand_torch.solvers.mixing import priced_mixture
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.margins import stacked

_SPARE = 1.05  # times the excess that is allowed, so that the eased problem is not on the edge of feasible
_BOUNDLESS = 1e6
_NOTICEABLE = 0.03  # a miss on the out-of-fold scores


@dataclass(frozen=True)
class Estimate:
    """One problem over the `rows` of all copies. `give` is for `best_responses`."""

    rows: Rows
    compiled: CompiledProblem
    estimated: slice  # the limits on the second copy
    give: Tensor

    @staticmethod
    def of(compiled: CompiledProblem, copies: list[Rows]) -> "Estimate":
        labels = copies[0].labels
        on_copies = held_out.on_copies(compiled, len(copies), _countable(compiled, labels))
        estimated = slice(on_copies.stated.stop - compiled.stated.stop, on_copies.stated.stop)
        give = torch.ones(len(on_copies.limits), dtype=torch.float64)
        give[estimated] = FIRM * compiled.goal_size / _price(compiled, labels)
        return Estimate(stacked(*copies), on_copies, estimated, give)

    def margins(self, terms: Tensor) -> Margins:
        """The problem, with the estimated limits eased as far as their price asks of these members."""
        compiled = self.compiled
        best = priced_mixture(compiled, terms, elastic=self.give, penalty=FIRM * compiled.goal_size)
        excess = compiled.figures(best.weights @ terms).excess.nan_to_num(0.0).clamp(min=0)
        sizes = -_SPARE * excess[compiled.owner[self.estimated]]
        return Margins(self.rows, held_out.with_margins(compiled, sizes), sizes, terms)


def loosened(estimate: Margins) -> CompiledProblem:
    """Estimated limits bind only where a constraint has too few rows to be counted, and then not tightly."""
    compiled = estimate.compiled
    counted, estimated = compiled.owner[compiled.stated].tensor_split([-len(estimate.sizes)])
    forms = (owners.bincount(minlength=len(compiled.problem.constraints)) for owners in (counted, estimated))
    room = torch.where(torch.eq(*forms)[estimated], _BOUNDLESS, _NOTICEABLE)
    return held_out.with_margins(compiled, -room.double())


def _price(compiled: CompiledProblem, labels: Labels) -> float:
    """Of a unit of excess out of fold: the loss of the worst constant answer."""
    return compiled.loss(constants(compiled, labels)[1]).abs().max().item() or 1.0


def _countable(compiled: CompiledProblem, labels: Labels) -> Tensor:
    """The stated limits, but for those that compare a rate of few rows with another."""
    index = compiled.limits[compiled.stated].index
    is_rate = (index >= 0) & (index < len(compiled.rates))
    rows = compiled.effective_rows(labels)
    if compiled.strata:  # nothing is smoothed, so only a group that is truly small gains by being let off
        rows = compiled.counts(compiled.row_counts(replace(labels, weight=None))).perfect
    has_few = (rows < TRUSTED_ROWS)[index * is_rate] & is_rate
    return (~has_few.any(1) | (is_rate.sum(1) < 2)).nonzero()[:, 0]


def with_expected_labels(rows: Rows, positive: Tensor, sample: Tensor) -> Rows:
    """Each row of the `sample` with both labels, weighted by its probability of being `positive`."""
    (inputs,) = rows.blocks
    twice = sample.repeat(2).to(rows.labels.y.device)
    labels = rows.labels[twice]
    y = (torch.arange(len(twice), device=twice.device) >= len(sample)).to(labels.y.dtype)
    share = torch.where(y > 0, positive.to(twice.device)[twice], 1 - positive.to(twice.device)[twice])
    weight = share * row_weights(labels)
    weight *= row_weights(rows.labels).sum() / weight.sum()
    return Rows([inputs.select(twice)], replace(labels, y=y, weight=weight), rows.is_sample)


def missed_out_of_fold(ensemble: Ensemble, compiled: CompiledProblem) -> Iterator[str]:
    """For an ensemble that is held to less than its constraints out of fold."""
    assert ensemble.pool is not None and ensemble.pool.unseen is not None
    table = ensemble.expected(count_members(ensemble.members, compiled, ensemble.pool.unseen))
    figures = compiled.figures(compiled.terms(table))
    excess = figures.excess.nan_to_num(0.0)
    if len(excess) and excess.max() > _NOTICEABLE:
        worst = int(excess.argmax())
        advice = " A confidence, such as task.confidence=0.9, trains on those scores." * (not compiled.strata)
        yield (
            "On so few rows the trees flatter the rates: scored out of fold, "
            f"{compiled.problem.constraints[worst]} is exceeded {compiled.miss(figures, worst, 2)}, and "
            f"new rows may do the same.{advice}"
        )
