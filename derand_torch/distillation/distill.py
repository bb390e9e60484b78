"""The strategy that ships one ordinary scorer with one cut."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from derand_torch.distillation.forests import forest_candidates, label_trees
from derand_torch.distillation.linear import label_candidates, member_candidates, member_weights
from derand_torch.distillation.monotone import Order, orders_of
from derand_torch.distillation.one_cut import Cut, OneCut, Scorer, Trees, Weights
from derand_torch.distillation.shortcomings import NOTICEABLE_LOSS, shortcoming
from derand_torch.distillation.steering import Shortfall, Steering
from derand_torch.distillation.task import Candidate, Task
from derand_torch.distillation.teacher import teacher_margins
from derand_torch.encoding.features import OneHot
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.boosted.heads import probabilities_of
from derand_torch.fitting.calibration import rising_curve
from derand_torch.kernels.curves import Curve
from derand_torch.kernels.heads import WHOLE, Heads, LinearLogits
from derand_torch.kernels.linear_bank import LinearBank
from derand_torch.kernels.members import Members
from derand_torch.kernels.output import Output
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import FitData, Strategy

_ROUNDS = 3  # of correction. One follows another only while the model falls short


@dataclass(frozen=True, kw_only=True)
class Distill(Strategy):
    """One forest or one linear model, with one cut. It holds no model of the group and no hash.

    The constraints' correction becomes further trees, or a change of the weights. It is left out if a cut
    alone meets the constraints with an objective within `tolerance` of the stochastic model's.
    """

    name = "distill"
    tolerance: float = 0.001
    _monotone: dict[str, int] = field(default_factory=dict, init=False, repr=False, compare=False)
    _orders: tuple[Order, ...] = field(default=(), init=False, repr=False)
    _unread: tuple[int, ...] = field(default=(), init=False, repr=False)
    _blanks: tuple[tuple[range, list[int]], ...] = field(default=(), init=False, repr=False, compare=False)

    def for_table(self, schema: Schema, monotone: Mapping[str, int], unread: Collection[str] = ()) -> Self:
        """A copy that keeps to `monotone`, and whose correction leaves the `unread` columns alone."""
        if schema.use_groups:
            raise DerandError(
                "distill ships a model that does not read the group, and this one is given the group. "
                "Leave out dataset.use_groups and model.by_group, or use +strategy=auto."
            )
        places = [place for each, own in schema.placed_features() for place in own if each.column in unread]
        bound = copy(self)
        object.__setattr__(bound, "_monotone", dict(monotone))
        object.__setattr__(bound, "_orders", tuple(orders_of(monotone, schema)))
        object.__setattr__(bound, "_unread", tuple(places))
        object.__setattr__(bound, "_blanks", tuple(_blank_codes(schema)))
        return bound

    def fit(self, ensemble: Ensemble, data: FitData) -> Cut:
        task, chosen = self.choose(ensemble, data)
        scorer = chosen.build()
        scores = scorer.sums(task.x) + chosen.surprise
        cut = task.steering.best_cut(scores)
        model = cut_model(scorer, cut, scores - cut, task, ensemble, data)
        model.origin = {**model.origin, "note": f"holds {chosen.note}", **self.record()}
        return model

    def record(self) -> dict[str, dict[str, int]]:
        """For a model's origin: the directions that it keeps, which a retrain should keep too."""
        return {"monotone": self._monotone} if self._monotone else {}

    def choose(self, ensemble: Ensemble, data: FitData) -> tuple[Task, Candidate]:
        check_output(ensemble.members.output)
        task = self._task(ensemble, data)
        violation, loss = _of_ensemble(ensemble, task, data)
        enough = Shortfall(violation, loss + self.tolerance)
        return task, _best(_candidates(task, ensemble), task.steering, enough)

    def _task(self, ensemble: Ensemble, data: FitData) -> Task:
        members = ensemble.members
        if not isinstance(members.bank, Heads | LinearBank):
            raise cannot_distill("a network")
        rows = data.rows
        probabilities = teacher = None
        if isinstance(members.bank, Heads):
            probabilities = probabilities_of(rows.scored(members)).cpu().double().unflatten(1, (2, -1))
            teacher = teacher_margins(ensemble, probabilities)
        steering = Steering(data.require_compiled(self.name), rows.labels.map(Tensor.cpu))
        training = (data.cluster_rows or rows).labels.map(Tensor.cpu)
        weight = (
            torch.ones(len(training), dtype=torch.float64) if training.weight is None else training.weight
        )
        x = rows.features(members.grid.width).cpu()
        return Task(
            x, weight, steering, probabilities, teacher, self._orders, self._unread, dict(self._blanks)
        )


def cut_model(
    scorer: Scorer, cut: float, margins: Tensor, task: Task, ensemble: Ensemble, data: FitData
) -> Cut:
    """With its score's curve, and a warning if it falls short. `margins` are as the `task` measures it."""
    model = (OneCut if isinstance(scorer, Trees | Weights) else Cut)(scorer, cut)
    model.origin = {"calibration": [_link(margins, task, ensemble.members, data.rows)]}
    if message := shortcoming(margins, task, ensemble, data, _of_ensemble(ensemble, task, data)):
        warnings.warn(message, DerandWarning, stacklevel=3)
    return model.to(ensemble.members.source.device)


def _of_ensemble(ensemble: Ensemble, task: Task, data: FitData) -> Shortfall:
    compiled = task.steering.compiled
    tables = count_members(ensemble.members, compiled, data.rows)
    return task.steering.shortfall(compiled.terms(ensemble.expected(tables)))


def plain_scorer(members: Members, x: Tensor) -> Scorer:
    """The trees or the weights of a run's unconstrained model, whose training rows are `x`."""
    if isinstance(members.bank, Heads):
        return label_trees(members.bank.scorer, x)
    return member_weights(members, x)


def check_output(output: Output) -> None:
    if output != Output("binary"):
        kinds = {"binary": f"has {output.width} heads", "multiclass": f"has {output.width} classes"}
        raise DerandError(
            "distill puts one cut on one score, so it needs two classes and one head, and this task "
            f"{kinds.get(output.kind, 'is a regression')}. Use +strategy=auto (in Python, dr.Auto())."
        )


def cannot_distill(base: str, reason: object = "") -> DerandError:
    because = f", because {reason}" if reason else ""
    return DerandError(
        f"distill cannot turn {base} into one forest or one vector of weights{because}. It takes boosted "
        "trees or a linear model, after no other steps than scalers, selectors, imputers of NaN, and one-hot "
        "or ordinal encoders. Otherwise use a strategy such as +strategy=auto (in Python, dr.Auto())."
    )


def warn_not_monotone(strategy: str) -> None:
    message = (
        f"The strategy {strategy} does not keep monotone constraints: a row can lose its acceptance as such "
        "a column improves. +strategy=distill (in Python, strategy=dr.Distill()) keeps them."
    )
    warnings.warn(message, DerandWarning, stacklevel=4)


def _blank_codes(schema: Schema) -> Iterator[tuple[range, list[int]]]:
    for feature, places in schema.placed_features():
        if isinstance(feature, OneHot):
            named = [code for code, level in enumerate(feature.levels, 1) if level is not None]
            yield places, sorted(set(range(len(places) + 1)) - set(named))


def _candidates(task: Task, ensemble: Ensemble) -> Iterator[Iterator[Candidate]]:
    rounds = 0 if task.steering.compiled.has_fixed_costs else _ROUNDS
    bank = ensemble.members.bank
    if not isinstance(bank, Heads):
        return member_candidates(task, ensemble, rounds)
    family = label_candidates if isinstance(bank.scorer.label, LinearLogits) else forest_candidates
    return family(task, bank.scorer, rounds)


def _best(series: Iterable[Iterable[Candidate]], steering: Steering, enough: Shortfall) -> Candidate:
    """The first that does well `enough`, or else the best. Each series is a start and its corrections."""
    tried = []
    for candidates in series:
        for corrections, candidate in enumerate(candidates):
            margins = candidate.scores - steering.best_cut(candidate.scores)
            shortfall = Shortfall(*map(max, steering.judge(margins), enough))
            if shortfall == enough:
                return candidate
            tried.append((shortfall, candidate))
            is_close = shortfall.loss <= enough.loss + NOTICEABLE_LOSS * steering.compiled.goal_size
            if corrections and shortfall.violation == enough.violation and is_close:
                break
    return min(tried, key=lambda pair: pair[0])[1]


def _link(margins: Tensor, task: Task, members: Members, rows: Rows) -> Curve:
    """From margins to log odds. Our own trees know their rows, so their estimates stand in for the labels."""
    positive = rows.labels.y.cpu().double()
    if isinstance(members.bank, Heads) and members.bank.scorer.label is None:
        assert task.probabilities is not None
        positive = task.probabilities[:, 1].sum(1) / WHOLE
    counted = task.weight.nonzero()[:, 0]
    curve = rising_curve(*(column[counted].numpy() for column in (margins, positive, task.weight)))
    if len(curve["margins"]) > 1:
        return curve
    (margin,), (log_odds,) = curve["margins"], curve["log_odds"]
    return {"margins": [margin, margin + 1], "log_odds": [log_odds, log_odds + 1e-3]}  # it must still rise
