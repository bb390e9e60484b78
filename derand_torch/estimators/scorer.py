"""A frozen scorer as a lottery over thresholds that meets a problem's constraints."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators import raw
from derand_torch.estimators.hashed_rows import HashedRows, scores_alone
from derand_torch.estimators.known import Known, positive_last
from derand_torch.estimators.numbering import require_labels
from derand_torch.estimators.outside import ThresholdMembers
from derand_torch.estimators.stable import Groups, Outside, StableModel
from derand_torch.fitting import pipeline
from derand_torch.fitting.thresholds import search_thresholds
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
    rows = raw.count(X)
    y = next(iter(raw.columns_in(y, rows, "y").values()))
    classes = _classes(scorer, y, positive)

    known = Known.of(problem, y, classes, group, "group", sample_weight)

    if by_group and "group" not in known.sources:
        raise DerandError("by_group=True needs each row's group. Pass group=...")
    side = known.labels.attributes["group"].numpy() if by_group else np.zeros(rows, np.int64)
    names = known.groups if by_group else [()]
    spellings = {name: index for index, name in enumerate(names)}
    groups = Groups(spellings, known.sources["group"]) if by_group else None
    outside = Outside(
        partial(_score_and_side, scorer, classes[1]), pd.Series(classes).to_numpy(), groups=groups
    )
    scores = torch.from_numpy(outside.scores(X, side))
    hashed = HashedRows(strategy, X)

    labels = known.labels
    data = pipeline.prepare(known.problem, 1, Rows([scores_alone(scores)], labels))
    compiled = data.require_compiled("from_scorer")
    responses = search_thresholds(compiled, scores[:, 0], torch.from_numpy(side), len(names), labels)
    members = ThresholdMembers.at(responses.parameters, hashed.grid)
    ensemble = pipeline.weigh(Pool.of(members, responses.terms), data)
    data = _with_cells(data, ensemble, strategy, hashed, X, side if by_group else None)

    applied = strategy
    if isinstance(strategy, Randomized) and strategy.seeds > 1:
        applied = replace(strategy, strict=True, seeds=1)
        data = replace(data, most_draws=strategy.seeds)
    (module,) = pipeline.derandomize(ensemble, data, {strategy.name: applied}).values()
    if (redraws := module.origin.get("redraws")) and redraws["miss"]:
        warnings.warn(
            f"None of {redraws['draws']} seeds meets the constraints on the training rows. The closest, "
            f"which is kept, exceeds them by {redraws['miss']:.4f}. Loosen them, or try more seeds.",
            DerandWarning,
            stacklevel=3,
        )
    return StableModel(outside, strategy, hashed, module, known.problem)


def _with_cells(
    data: FitData, ensemble: Ensemble, strategy: Strategy, hashed: HashedRows, X: Any, side: np.ndarray | None
) -> FitData:
    """`data` with the cells that the strategy reads. A random draw reads only those of contested rows."""
    (inputs,) = data.rows.blocks
    assert inputs.scores is not None
    members = ensemble.members
    contested = members.contested(members(members.project(inputs)))
    if side is None and (share := contested.double().mean().item()) > _MOSTLY:
        warnings.warn(
            f"No one threshold on this score meets the constraints, so the strategy decides {share:.0%} of "
            "the rows by lot. dr.Classifier(FrozenEstimator(model), constraints) needs no group to decide "
            "either, and draws lots for few rows if the features tell of the group. Or pass by_group=True.",
            DerandWarning,
            stacklevel=4,
        )
    read = contested if isinstance(strategy, Randomized) else torch.ones_like(contested)
    blocks = list(hashed.inputs(X, np.flatnonzero(read), inputs.scores, side))
    blocks += [] if read.all() else [scores_alone(inputs.scores.index_select(0, (~read).nonzero()[:, 0]))]
    labels = Labels.join([data.rows.labels[read], data.rows.labels[~read]])
    return replace(data, rows=Rows(blocks, labels), cluster_rows=hashed.cluster_rows(X))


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
    scores = raw.numbers(function(X), raw.count(X))
    if scores.shape[1] > 2:
        raise DerandError(f"The scorer gives {scores.shape[1]} scores a row. Thresholds need two classes.")
    if not (finite := np.isfinite(scores[:, -1])).all():
        raise DerandError(f"The score of row {int(finite.argmin())} is not a finite number.")
    # An estimator scores its second class.
    return scores[:, -1] * (1 if getattr(scorer, "classes_", [None, positive])[1] == positive else -1)


def _classes(scorer: Any, y: np.ndarray, positive: Any) -> list[Any]:
    require_labels(y)
    classes = list(scorer.classes_) if hasattr(scorer, "classes_") else sorted(pd.unique(y))
    if len(classes) != 2:
        raise DerandError(f"Thresholds on a score need two classes, and there are {len(classes):,}.")
    return positive_last(classes, positive)
