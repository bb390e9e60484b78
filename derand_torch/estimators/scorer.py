"""A frozen scorer as an ensemble of thresholds that meets a problem's constraints."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from derand_torch.conversion.user_estimator import by_name
from derand_torch.encoding.attributes import Attribute
from derand_torch.encoding.intake import columns_in, count_rows, one_column, require_same_order
from derand_torch.encoding.labelling import for_training, positive_last, require_labels
from derand_torch.encoding.schema import GROUP
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators.hashed_rows import HashedRows, scores_alone
from derand_torch.estimators.score_members import ThresholdMembers
from derand_torch.estimators.stable import Outside, StableModel, numbers_in
from derand_torch.fitting import pipeline
from derand_torch.fitting.thresholds import Found, search_thresholds
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.randomized import Randomized

_MOSTLY = 0.5  # the share of contested rows beyond which the score hardly decides


def of_thresholds(
    scorer: Any,
    X: Any,
    y: Any,
    group: Any,
    problem: Problem,
    by_group: bool,
    strategy: Strategy,
    positive: Any,
    sample_weight: Any,
) -> StableModel:
    if not isinstance(strategy, Strategy):
        raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.Hashing().")
    if not isinstance(problem, Problem):
        raise DerandError("problem must be a dr.Problem, such as dr.Problem(dr.equalized_odds(0.02)).")
    require_same_order(X=X, y=y, group=group, sample_weight=sample_weight)
    rows = count_rows(X)
    y = one_column(y, rows, "y")
    classes = _classes(scorer, y, positive)
    schema, problem, labels = for_training(
        problem, y, classes, columns_in(group, rows, "group"), sample_weight
    )
    if by_group and GROUP not in labels.attributes:
        raise DerandError("by_group=True needs each row's group. Pass group=...")

    numbered = Attribute.of([GROUP], problem.levels.get(GROUP, []))  # for groups that came as their codes
    groups = schema.attributes.get(GROUP, numbered) if by_group else None
    side = labels.attributes[GROUP] if by_group else torch.zeros(rows, dtype=torch.long)
    outside = Outside(
        partial(_score_and_side, scorer, classes[1]), pd.Series(classes).to_numpy(), groups=groups
    )
    scores = torch.from_numpy(outside.scores(X, side.numpy()))
    hashed = HashedRows(strategy, X)

    def thresholds(data: FitData) -> Found:
        compiled = data.require_compiled("from_scorer")
        responses = search_thresholds(
            compiled, scores[:, 0], side, len(groups.levels) if groups else 1, labels
        )
        members = ThresholdMembers.at(responses.parameters, hashed.grid)
        return Found(Pool.of(members, responses.terms), data, responses.multipliers)

    on_cells = _OnCells(strategy, hashed, X, side.numpy() if by_group else None)
    module = pipeline.fit(Rows([scores_alone(scores)], labels), problem, 1, thresholds, on_cells)
    if (redraws := module.origin.get("redraws")) and redraws["miss"]:
        warnings.warn(
            f"None of {redraws['draws']} seeds meets the constraints on the training rows. The closest, "
            f"which is kept, exceeds them by {redraws['miss']:.4f}. Loosen them, or try more seeds.",
            DerandWarning,
            stacklevel=3,
        )
    return StableModel(outside, strategy, hashed, module, problem, schema)


@dataclass(frozen=True)
class _OnCells(Strategy):
    """Hands `strategy` the cells of `X`. They are costly, so a random draw gets only contested rows'."""

    strategy: Strategy
    hashed: HashedRows
    X: Any
    side: np.ndarray | None

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        strategy = self.strategy
        (inputs,) = data.rows.blocks
        assert inputs.scores is not None
        members = ensemble.members
        contested = members.contested(members(members.project(inputs)))
        if self.side is None and (share := contested.double().mean().item()) > _MOSTLY:
            message = (
                f"No one threshold on this score meets the constraints, so the strategy decides {share:.0%} "
                "of the rows by lot. dr.Classifier(FrozenEstimator(model), constraints) needs no group to "
                "decide either, and draws lots for few rows if the features tell of the group. Or pass "
                "by_group=True."
            )
            warnings.warn(message, DerandWarning, stacklevel=2)

        read = contested if isinstance(strategy, Randomized) else torch.ones_like(contested)
        blocks = list(self.hashed.inputs(self.X, np.flatnonzero(read), inputs.scores, self.side))
        blocks += [] if read.all() else [inputs.select((~read).nonzero()[:, 0])]
        labels = Labels.join([data.rows.labels[read], data.rows.labels[~read]])
        data = replace(data, rows=Rows(blocks, labels), cluster_rows=self.hashed.cluster_rows(self.X))
        if (
            isinstance(strategy, Randomized) and strategy.seeds > 1
        ):  # there are no validation rows to choose on
            data = replace(data, most_draws=strategy.seeds)
            strategy = replace(strategy, strict=True, seeds=1)
        return strategy.fit(ensemble, data)


def _score_and_side(scorer: Any, positive: Any, X: Any, side: np.ndarray | None) -> np.ndarray:
    scores = _scores(scorer, positive, X)
    return np.column_stack([scores, np.zeros(len(scores)) if side is None else side])


def _scores(scorer: Any, positive: Any, X: Any) -> np.ndarray:
    function = getattr(scorer, "predict_proba", None) or getattr(scorer, "decision_function", scorer)
    if not callable(function):
        raise DerandError(
            f"A {type(scorer).__name__} gives no scores. Pass a function of the rows, or an estimator with "
            "predict_proba or decision_function."
        )
    scores = numbers_in(function(by_name(scorer, X)), count_rows(X))
    if scores.shape[1] > 2:
        raise DerandError(f"The scorer gives {scores.shape[1]} scores a row. Thresholds need two classes.")
    if not (finite := np.isfinite(scores[:, -1])).all():
        raise DerandError(f"The score of row {int(finite.argmin())} is not a finite number.")
    # An estimator scores its second class.
    return scores[:, -1] * (1 if getattr(scorer, "classes_", [None, positive])[1] == positive else -1)


def _classes(scorer: Any, y: pd.Series, positive: Any) -> list[Any]:
    require_labels(y)
    classes = (
        np.asarray(scorer.classes_).tolist() if hasattr(scorer, "classes_") else sorted(y.unique().tolist())
    )
    if len(classes) != 2:
        raise DerandError(f"Thresholds on a score need two classes, and there are {len(classes):,}.")
    return positive_last(classes, positive)
