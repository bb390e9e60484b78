"""The strategy that goes as far from the previous model to a fresh one as a cap on flips allows."""

import warnings
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derand_torch.arguments import optional
from derand_torch.distillation.distill import Distill, cut_model
from derand_torch.distillation.one_cut import Cut, Scorer, Trees, Weights
from derand_torch.distillation.steering import Nearest, closeness
from derand_torch.distillation.task import Candidate, Task
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.boosted.estimate import loosened
from derand_torch.kernels.curves import margins_of
from derand_torch.kernels.inputs import Inputs
from derand_torch.retraining.anchored import Anchor, Anchored
from derand_torch.retraining.blends import Blends, ForestBlends, LinearBlends, can_blend, imitation
from derand_torch.retraining.previous import Previous, anchor_of
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.auto import Auto
from derand_torch.strategies.base import FitData, Strategy, generator
from derand_torch.tables.text import fold_name

_TRIES = 4  # of a share, each with its corrections
_NEAR_ENOUGH = 0.9  # of the flips that are allowed
_MADE_UP_ROWS = 12_000
_MADE_UP_NUMBERS = 2**25
_SWAPPED = 0.2  # the share of a made-up row's cells that come from other rows


class Retrain(Strategy):
    """Takes the place of `strategy`. With `Distill` the result is one score, and with `Auto` if it can be."""

    def __init__(self, strategy: Strategy, previous: Previous, max_flips: Any, schema: Schema) -> None:
        vars(self)["name"] = strategy.name
        self.may_anchor = not isinstance(strategy, Distill)
        self.distill = strategy if isinstance(strategy, Distill) else Distill().for_table(schema, {})
        self.previous = previous
        self.max_flips = float(max_flips)
        self.schema = schema
        _warn_of_lost_order(previous.module.origin, self.distill.record())
        _warn_of_two_types(schema)

    def fit(self, ensemble: Ensemble, data: FitData) -> Cut:
        task, fresh = self.distill.choose(ensemble, data)
        task = _without_chasing_noise(task, ensemble)
        previous = self.previous.on(self.schema, task.x[task.sample])
        made_up = _made_up(task.x[task.sample], self.schema)
        scorer = fresh.build()
        assert isinstance(scorer, Trees | Weights)
        start = self._start(previous, scorer, task, made_up)

        search = _Search(task, previous, start, fresh, self.max_flips)
        best = search.best(search.blends(scorer, made_up, prune=True))
        if best.flips > self.max_flips and isinstance(scorer, Trees):  # the cap counts for more than the size
            best = min(best, search.best(search.blends(scorer, made_up, prune=False)), key=search.rank)
        if best.flips > self.max_flips:
            warnings.warn(_gave_way(best.flips, self.max_flips, start), DerandWarning, stacklevel=2)
        model = cut_model(*search.result(best), task, ensemble, data)
        model.origin = {**model.origin, **_record(best, self.max_flips), **self.distill.record()}
        return model

    def _start(self, previous: Cut, fresh: Trees | Weights, task: Task, made_up: Tensor) -> "_Start":
        scorer = previous.scorer
        if can_blend(scorer, fresh, task):
            return _Start(scorer, previous.cut)
        if not self.may_anchor:
            rows = replace(task, x=made_up, weight=torch.ones(len(made_up), dtype=torch.float64))
            copy = imitation(_soft_margins(previous, fresh, made_up), fresh, rows)
            nearest = Nearest(task.steering, previous.margins(task.x))
            return _Start(copy, nearest.best_cut(copy.sums(task.x), constrained=False), is_imitation=True)
        if isinstance(scorer, Anchored) and can_blend(scorer.scorer, fresh, task):
            return _Start(scorer.scorer, previous.cut, scorer.anchor, scorer.pull)
        return _Start(
            None, 0.0, scorer if isinstance(scorer, Anchor) else anchor_of(previous, self.schema), 1.0
        )


def check_retraining(strategy: Strategy, previous: Any, max_flips: Any, prefix: str = "") -> None:
    """Without a previous model, as in a first month, the cap has no effect."""
    optional(f"{prefix}max_flips", max_flips)
    if previous is None:
        return
    if max_flips is None:
        raise DerandError(
            f"{prefix}previous needs {prefix}max_flips, the share of decisions that may change, such as 0.01."
        )
    if not isinstance(strategy, Auto | Distill):
        raise DerandError(
            f"The strategy {strategy.name} cannot start from a previous model. Use +strategy=distill or "
            "+strategy=auto (in Python, dr.Distill() or the default)."
        )


def _warn_of_lost_order(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Of two origins. A retrain keeps only the directions that it is given."""
    kept = set(map(fold_name, new.get("monotone", {})))
    if lost := {name: sign for name, sign in old.get("monotone", {}).items() if fold_name(name) not in kept}:
        message = (
            f"The previous model is monotone in {lost}, and this one is not held to that. To keep it, name "
            "those columns in model.monotone with +strategy=distill (in Python, monotone= and dr.Distill())."
        )
        warnings.warn(message, DerandWarning, stacklevel=4)


def _warn_of_two_types(schema: Schema) -> None:
    """The previous model's features come last."""
    earlier = schema.input_types
    for feature in schema.features:
        types = {feature.type, earlier[feature.column]}
        if len(types) > 1 and types != {"number", "boolean"}:
            message = (
                f"The previous model reads {feature.column!r} as a {earlier[feature.column]}, and this table "
                f"has it as a {feature.type}. The new model and all its successors will read it both ways, "
                "so they cannot be exported over raw columns. To avoid that, give it its earlier type."
            )
            warnings.warn(message, DerandWarning, stacklevel=4)


@dataclass(frozen=True)
class _Start:
    """The previous margins, as a scorer that can be blended, plus `pull` times an anchor, less the cut."""

    scorer: Any
    cut: float
    anchor: Anchor | None = None
    pull: float = 0.0
    is_imitation: bool = False

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The margins, and the anchor's part in them."""
        zero = torch.zeros(len(x), dtype=torch.float64)
        anchored = self.pull * self.anchor.sums(x) if self.anchor else zero
        return (self.scorer.sums(x) if self.scorer else zero) + anchored - self.cut, anchored


class _Try(NamedTuple):
    share: float  # of the fresh model
    candidate: Candidate
    pull: float
    cut: float
    margins: Tensor  # as the constraints are measured
    violation: float
    flips: float


class _Search:
    """For the largest share of the `fresh` model that, once corrected, flips few enough training rows."""

    def __init__(self, task: Task, previous: Cut, start: _Start, fresh: Candidate, max_flips: float) -> None:
        self.task = task
        self.previous = previous
        self.start = start
        self.fresh = fresh
        self.was_accepted = previous.margins(task.x[: len(task.weight)]) > 0
        self.old_margins, self.anchored = start.parts(task.x)
        self.fresh_cut = task.steering.best_cut(fresh.scores)
        self.violation = task.steering.judge(
            fresh.scores - self.fresh_cut
        ).violation  # no blend need do better
        rows = (task.weight.sum().square() / task.weight.square().sum()).item()
        # New rows flip as often only on average, so this is a standard error below the cap.
        self.aim = max(max_flips / 2, max_flips - (max_flips * (1 - max_flips) / rows) ** 0.5)
        self.can_move = self.aim * rows >= 1

    def blends(self, fresh: Trees | Weights, made_up: Tensor, prune: bool) -> Blends:
        if isinstance(fresh, Weights):
            return LinearBlends(self.start.scorer, fresh)
        ends = self.start.parts(made_up)[0], fresh.sums(made_up) - self.fresh_cut
        margins = torch.lerp(*ends, self._uncorrected_share()) if prune else None
        return ForestBlends(self.start.scorer, fresh, made_up, margins)

    def best(self, blends: Blends) -> _Try:
        tries = list(self._tries(blends))
        if not any(map(self._is_good, tries)) and tries[-1].share > 0:
            tries.append(self._try(blends, 0.0))
        if all(each.violation > self.violation for each in tries):
            tries.append(self._try(blends, 1.0))
        return min(tries, key=self.rank)

    def result(self, best: _Try) -> tuple[Scorer, float, Tensor]:
        """The scorer, its cut and its margins. Where no training row flips, no other row need."""
        if best.share == best.flips == 0 and not self.start.is_imitation:
            return self.previous.scorer, self.previous.cut, self.old_margins
        scorer = best.candidate.build()
        if self.start.anchor and best.pull:
            scorer = Anchored(scorer, self.start.anchor, best.pull)
        return scorer, best.cut, best.margins

    def rank(self, each: _Try) -> tuple[float, ...]:
        """The constraints come before the cap."""
        return max(each.violation, self.violation), max(each.flips, self.aim), -each.share

    def _is_good(self, each: _Try) -> bool:
        return each.violation <= self.violation and each.flips <= self.aim

    def _tries(self, blends: Blends) -> Iterator[_Try]:
        low, high = 0.0, 1.0
        share = self._uncorrected_share()
        for _ in range(_TRIES):
            yield (each := self._try(blends, share))
            if not self._is_good(each):
                high = share
            elif self.can_move and share < 1 and each.flips < _NEAR_ENOUGH * self.aim:
                low = share
            else:
                return
            if high == 0:
                return
            guess = share * self.aim / each.flips if each.flips else high
            if each.violation > self.violation or not low < guess < high:
                guess = (low + high) / 2
            # Corrections add flips that do not shrink with the share, so it falls only so fast.
            lowest = low + 0.6 * (high - low) if share == high else low
            share = min(max(guess, lowest), high - 0.15 * (high - low))

    def _uncorrected_share(self) -> float:
        """A row flips once the share passes the point where its blended margin is zero."""
        if not self.can_move:
            return 0.0
        old, new = (
            each[: len(self.was_accepted)] for each in (self.old_margins, self.fresh.sums - self.fresh_cut)
        )
        points = (old / (old - new)).where((old > 0) != (new > 0), torch.inf).sort()
        flips = self.task.weight[points.indices].cumsum(0) / self.task.weight.sum()
        first_too_many = min(int((flips <= self.aim).sum()), len(flips) - 1)
        return min(1.0, 0.999 * points.values[first_too_many].item())

    def _try(self, blends: Blends, share: float) -> _Try:
        wanted = torch.lerp(self.old_margins, self.fresh.scores - self.fresh_cut, share)
        nearest = Nearest(self.task.steering, wanted)
        beside = torch.lerp(self.anchored, self.fresh.surprise, share)
        tries = []
        for candidate in blends.candidates(share, replace(self.task, steering=nearest), beside):
            cut = nearest.best_cut(candidate.scores)
            # A correction may scale the blend, and then it scales all that stands beside it.
            kept = (1 - share) * (candidate.surprise.norm() / beside.norm()).nan_to_num().item()
            flips = self._flips(candidate.sums + kept * self.anchored - cut)
            margins = candidate.scores - cut
            violation = nearest.judge(margins).violation
            tries.append(_Try(share, candidate, kept * self.start.pull, cut, margins, violation, flips))
            if self._is_good(tries[-1]):
                break
        return min(tries, key=self.rank)

    def _flips(self, margins: Tensor) -> float:
        flipped = (margins[: len(self.was_accepted)] > 0) != self.was_accepted
        return (self.task.weight[flipped].sum() / self.task.weight.sum()).item()


def _without_chasing_noise(task: Task, ensemble: Ensemble) -> Task:
    """Estimated rates move from fit to fit, and no flip is spent on following them closely."""
    if not ensemble.pool or not ensemble.margins or ensemble.margins is not ensemble.pool.estimate:
        return task
    steering = copy(task.steering)
    steering.compiled = loosened(ensemble.margins)
    return replace(task, steering=steering)


def _made_up(x: Tensor, schema: Schema) -> Tensor:
    """Rows like `x`. What is fitted on them leaves the real ones to count flips fairly."""
    random = generator(0, "made-up rows")
    count = min(_MADE_UP_ROWS, _MADE_UP_NUMBERS // x.shape[1])
    rows = x[torch.randint(len(x), (count,), generator=random)]
    for places in schema.features_by_column.values():
        swapped = (torch.rand(count, generator=random) < _SWAPPED).nonzero()
        rows[swapped, places] = x[torch.randint(len(x), swapped.shape, generator=random), places]
    return rows


def _soft_margins(previous: Cut, fresh: Scorer, x: Tensor) -> Tensor:
    """With the sign of nearly all the previous decisions, and about the slope of the fresh scorer."""
    margins = previous.margins(x)
    if isinstance(anchor := previous.scorer, Anchor):
        margins = margins_of(anchor.model.members, anchor.model.weights, Inputs((anchor.recoding(x),)))[:, 0]
    weight = closeness(margins)
    spreads = [torch.cov(each.double(), aweights=weight) for each in (fresh.sums(x), margins)]
    return margins * ((spreads[0] / spreads[1]).sqrt().nan_to_num(1.0, 1.0).item() or 1.0)


def _gave_way(flips: float, max_flips: float, start: _Start) -> str:
    cause = "Raise max_flips, or loosen the constraints."
    if start.is_imitation:
        cause = (
            "The previous model is not one score of this kind, or not monotone in these columns, so it could "
            "only be imitated. Later retrains start from this model exactly."
        )
    return (
        f"No model was found that keeps both the constraints and max_flips={max_flips:g}. The cap gave way: "
        f"{flips:.2%} of the training rows' decisions change, which is {100 * (flips - max_flips):.2f} "
        f"percentage points too many. {cause}"
    )


def _record(best: _Try, max_flips: float) -> dict[str, Any]:
    note = (
        f"went {best.share:.0%} of the way from the previous model to a fresh one, which changes "
        f"{best.flips:.2%} of the training rows' decisions"
    )
    return {"note": note, "flips": best.flips, "max_flips": max_flips}
