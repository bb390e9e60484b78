"""Ways in for a model that is trained already. Each returns a `StableModel`, which has `predict`."""

import csv
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from derand_torch.errors import DerandError
from derand_torch.estimators import raw
from derand_torch.estimators.hashed_rows import HashedRows
from derand_torch.estimators.outside import Chances
from derand_torch.estimators.stable import Groups, Outside, StableModel
from derand_torch.fitting.pipeline import derandomize
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.hashing import Hashing
from derand_torch.strategies.randomized import Randomized
from derand_torch.strategies.threshold import Threshold

_HASHING = Hashing()
_CHOSEN_HASHING = Hashing(seeds=64)
_SCORING = ("predict_proba", "decision_function", "predict")  # in Fairlearn's order of preference
_ROUNDING = 1e-4  # by how much probabilities may miss their range or their sum


def from_fairlearn(mitigator: Any, strategy: Strategy = _HASHING, *, X: Any = None) -> StableModel:
    """Derandomize a fitted ExponentiatedGradient or ThresholdOptimizer.

    Args:
        X: Training rows, for the strategies that fit clusters.
    """
    if hasattr(mitigator, "interpolated_thresholder_"):
        return _of_chances(_thresholder(mitigator), strategy, X)
    if hasattr(mitigator, "predictors_") and hasattr(mitigator, "weights_"):
        return _of_chances(_reduction(mitigator), strategy, X)
    raise DerandError(
        f"This {type(mitigator).__name__} is not a fitted ExponentiatedGradient or ThresholdOptimizer. "
        "Call its fit first, or use dr.from_probabilities."
    )


def from_probabilities(
    function: Callable[..., Any],
    strategy: Strategy = _HASHING,
    X: Any = None,
    classes: Sequence[Any] | None = None,
) -> StableModel:
    """Derandomize a function that gives the probability with which each decision is to be made.

    Args:
        function: Maps rows to `[rows]`, the chance of a positive, or to `[rows, classes]`. If `predict` is
            given `sensitive_features`, so is the function, by that keyword.
        X: Training rows, for the strategies that fit clusters.
        classes: The labels to return, in the order of the columns. By default 0, 1, ...
    """
    if not callable(function):
        raise DerandError(f"Pass a function such as model.predict_proba, not a {type(function).__name__}.")
    return _of_chances(
        Outside(partial(_checked, function, classes), classes, passes_groups=True), strategy, X
    )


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


def _of_chances(outside: Outside, strategy: Strategy, X: Any) -> StableModel:
    if not isinstance(strategy, Threshold | Randomized):
        raise DerandError(
            f"{strategy!r} does not apply to a model that is known only by its probabilities. "
            "Use dr.Hashing(), dr.LSH(), dr.VarBin() or dr.Threshold()."
        )
    if isinstance(strategy, Randomized) and strategy.seeds > 1:
        raise DerandError("Choosing among seeds needs labels and a problem. Leave seeds at 1.")
    rows = HashedRows(strategy, X, outside.columns)
    ensemble = Ensemble(Chances.on(rows.grid), torch.ones(1, dtype=torch.float64))
    (module,) = derandomize(ensemble, FitData(rows.cluster_rows(X)), {strategy.name: strategy}).values()
    return StableModel(outside, strategy, rows, module)


def _checked(function: Callable[..., Any], classes: Any, X: Any, group: Any) -> np.ndarray:
    given = raw.numbers(function(X) if group is None else function(X, sensitive_features=group), raw.count(X))
    chances = np.column_stack([1 - given, given]) if given.shape[1] == 1 else given
    if not (valid := (chances >= -_ROUNDING).all(1) & (abs(chances.sum(1) - 1) <= _ROUNDING)).all():
        row = int(valid.argmin())
        raise DerandError(
            f"The function gave {given[row].tolist()} for row {row}. Probabilities lie from 0 to 1 and "
            "sum to 1; for raw scores use dr.from_scorer."
        )
    if classes is not None and len(classes) != chances.shape[1]:
        raise DerandError(f"The function gives {chances.shape[1]} classes, but classes names {len(classes)}.")
    chances = chances.clip(0, 1)
    return chances / chances.cumsum(1)[:, -1:]


def _reduction(mitigator: Any) -> Outside:
    from fairlearn.reductions import ClassificationMoment

    used = mitigator.weights_[mitigator.weights_ > 0]
    members = [mitigator.predictors_[index] for index in used.index]  # they align by index, not by position
    weights = used.to_numpy(np.float64) / used.sum()
    columns = next((each.feature_names_in_ for each in members if hasattr(each, "feature_names_in_")), None)
    if isinstance(mitigator.constraints, ClassificationMoment):
        return Outside(partial(_votes, members, weights), columns=columns)
    return Outside(partial(_same_for_all, weights), values=partial(_predictions, members), columns=columns)


def _predictions(members: list[Any], X: Any) -> np.ndarray:
    return np.column_stack([np.asarray(member.predict(X), np.float64) for member in members])


def _votes(members: list[Any], weights: np.ndarray, X: Any, group: None) -> np.ndarray:
    positive = (_predictions(members, X) * weights).cumsum(1)[:, -1].clip(0, 1)  # in one order in any batch
    return np.column_stack([1 - positive, positive])


def _same_for_all(weights: np.ndarray, X: Any, group: None) -> np.ndarray:
    return np.tile(weights, (raw.count(X), 1))


def _thresholder(mitigator: Any) -> Outside:
    rules = mitigator.interpolated_thresholder_.interpolation_dict
    estimator = mitigator.estimator_
    # Fairlearn joins several sensitive features into one text, with commas.
    parts = csv.reader(map(str, rules), escapechar="\\", quoting=csv.QUOTE_NONE)
    spellings = {tuple(map(raw.name_of, each)): index for index, each in enumerate(parts)}
    spellings |= {(raw.name_of(name),): index for index, name in enumerate(rules)}
    methods = _SCORING if mitigator.predict_method == "auto" else [mitigator.predict_method]
    score = next(getattr(estimator, name) for name in methods if hasattr(estimator, name))
    chances = partial(_interpolated, score, list(rules.values()))
    return Outside(chances, groups=Groups(spellings), columns=getattr(estimator, "feature_names_in_", None))


def _interpolated(score: Callable[[Any], Any], rules: list[Any], X: Any, group: np.ndarray) -> np.ndarray:
    """Each group mixes two thresholds and perhaps a constant. Fairlearn's own sum fails on float32 scores."""
    scores = raw.numbers(score(X), len(group))[:, -1]
    positive = np.zeros(len(group))
    for index in np.unique(group):
        rule = rules[index]
        own = scores[group == index]
        mixed = rule.p0 * rule.operation0(own) + rule.p1 * rule.operation1(own)
        ignored = rule.get("p_ignore", 0)
        positive[group == index] = ignored * rule.get("prediction_constant", 0) + (1 - ignored) * mixed
    return np.column_stack([1 - positive, positive]).clip(0, 1)
