"""Ways in for a model that is trained already. Each returns a `StableModel`, which has `predict`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from derand_torch.encoding.intake import count_rows
from derand_torch.errors import DerandError
from derand_torch.estimators import mitigators
from derand_torch.estimators.hashed_rows import HashedRows
from derand_torch.estimators.score_members import Probabilities
from derand_torch.estimators.stable import Outside, StableModel, numbers_in
from derand_torch.fitting.pipeline import derandomize
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.hashing import Hashing
from derand_torch.strategies.randomized import Randomized
from derand_torch.strategies.threshold import Threshold

_HASHING = Hashing()
_CHOSEN_HASHING = Hashing(seeds=64)
_ROUNDING = 1e-4  # by how much probabilities may miss their range or their sum


def from_fairlearn(mitigator: Any, strategy: Strategy = _HASHING, *, X: Any = None) -> StableModel:
    """Derandomize a fitted ExponentiatedGradient or ThresholdOptimizer.

    Args:
        X: Training rows, for the strategies that fit clusters.
    """
    return _of_probabilities(mitigators.outside_of(mitigator), strategy, X)


def from_probabilities(
    function: Callable[..., Any],
    strategy: Strategy = _HASHING,
    X: Any = None,
    classes: Sequence[Any] | None = None,
) -> StableModel:
    """Derandomize a function that gives the probability with which each decision is to be made.

    Args:
        function: Maps rows to `[rows]`, for the positive class, or to `[rows, classes]`. If `predict` is
            given `sensitive_features`, so is the function, by that keyword.
        X: Training rows, for the strategies that fit clusters.
        classes: The labels to return, in the order of the columns. By default 0, 1, ...
    """
    if not callable(function):
        raise DerandError(f"Pass a function such as model.predict_proba, not a {type(function).__name__}.")
    scores = partial(_checked, function, classes)
    return _of_probabilities(Outside(scores, classes, function=function), strategy, X)


def from_scorer(
    scorer: Any,
    X: Any,
    y: Any,
    group: Any = None,
    *,
    problem: Problem,
    by_group: bool = False,
    strategy: Strategy = _CHOSEN_HASHING,
    positive: Any = None,
    sample_weight: Any = None,
) -> StableModel:
    """Meet `problem` with the best mixture of thresholds on a frozen score, and derandomize that.

    Args:
        scorer: A function from rows to scores, or an estimator with `predict_proba` or `decision_function`.
        group: Each row's group; or a DataFrame or dict of columns, whose intersection is the group.
        by_group: Whether each group may have thresholds of its own. `predict` then needs the groups.
        strategy: Any. There are no validation rows, so `seeds` above 1 means `strict` with that many draws.
        positive: The label that high scores of a function stand for. By default the greater of the two.
        sample_weight: How much each row counts in every rate.
    """
    from derand_torch.estimators.scorer import of_thresholds  # it needs SciPy

    return of_thresholds(scorer, X, y, group, problem, by_group, strategy, positive, sample_weight)


def _of_probabilities(outside: Outside, strategy: Strategy, X: Any) -> StableModel:
    if not isinstance(strategy, Threshold | Randomized):
        raise DerandError(
            f"{strategy!r} does not apply to a model that is known only by its probabilities. "
            "Use dr.Hashing(), dr.LSH(), dr.VarBin() or dr.Threshold()."
        )
    if isinstance(strategy, Randomized) and strategy.seeds > 1:
        raise DerandError("Choosing among seeds needs labels and a problem. Leave seeds at 1.")
    rows = HashedRows(strategy, X, outside.columns)
    ensemble = Ensemble(Probabilities.on(rows.grid), torch.ones(1, dtype=torch.float64))
    (module,) = derandomize(ensemble, FitData(rows.cluster_rows(X)), {strategy.name: strategy}).values()
    return StableModel(outside, strategy, rows, module)


def _checked(function: Callable[..., Any], classes: Any, X: Any, group: Any) -> np.ndarray:
    given = numbers_in(function(X) if group is None else function(X, sensitive_features=group), count_rows(X))
    probabilities = np.column_stack([1 - given, given]) if given.shape[1] == 1 else given
    if not (
        valid := (probabilities >= -_ROUNDING).all(1) & (abs(probabilities.sum(1) - 1) <= _ROUNDING)
    ).all():
        row = int(valid.argmin())
        raise DerandError(
            f"The function gave {given[row].tolist()} for row {row}. Probabilities lie from 0 to 1 and "
            "sum to 1; for raw scores use dr.from_scorer."
        )
    if classes is not None and len(classes) != probabilities.shape[1]:
        raise DerandError(
            f"The function gives {probabilities.shape[1]} classes, but classes names {len(classes)}."
        )
    probabilities = probabilities.clip(0, 1)
    return probabilities / probabilities.cumsum(1)[:, -1:]
