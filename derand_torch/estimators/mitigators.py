"""Reads the ensemble out of Fairlearn's fitted mitigators."""

import csv
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.encoding.attributes import Attribute, spelled
from derand_torch.encoding.intake import count_rows
from derand_torch.errors import DerandError
from derand_torch.estimators.stable import Outside, numbers_in
from derand_torch.rates.levels import MISSING_LEVEL

_SCORING = ("predict_proba", "decision_function", "predict")  # in Fairlearn's order of preference


def outside_of(mitigator: Any) -> Outside:
    if hasattr(mitigator, "interpolated_thresholder_"):
        return _thresholder(mitigator)
    if hasattr(mitigator, "predictors_") and hasattr(mitigator, "weights_"):
        return _reduction(mitigator)
    raise DerandError(
        f"This {type(mitigator).__name__} is not a fitted ExponentiatedGradient or ThresholdOptimizer. "
        "Call its fit first, or use dr.from_probabilities."
    )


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
    return np.tile(weights, (count_rows(X), 1))


def _thresholder(mitigator: Any) -> Outside:
    rules = mitigator.interpolated_thresholder_.interpolation_dict
    estimator = mitigator.estimator_
    methods = _SCORING if mitigator.predict_method == "auto" else [mitigator.predict_method]
    score = next(getattr(estimator, name) for name in methods if hasattr(estimator, name))
    probabilities = partial(_interpolated, score, list(rules.values()))
    return Outside(
        probabilities, groups=_groups(list(rules)), columns=getattr(estimator, "feature_names_in_", None)
    )


def _groups(keys: list[Any]) -> Attribute:
    """Fairlearn joins several sensitive features into one text, with commas. A lone one may hold a comma."""
    names = [MISSING_LEVEL if pd.isna(key) else spelled(key) for key in keys]
    parts = csv.reader(names, escapechar="\\", quoting=csv.QUOTE_NONE)
    groups = Attribute.of([], [" & ".join(part.strip() for part in each) for each in parts])
    groups.codes |= Attribute.of([], names).codes
    return groups


def _interpolated(score: Callable[[Any], Any], rules: list[Any], X: Any, group: np.ndarray) -> np.ndarray:
    """Each group mixes two thresholds and perhaps a constant. Fairlearn's own sum fails on float32 scores."""
    scores = numbers_in(score(X), len(group))[:, -1]
    positive = np.zeros(len(group))
    for index in np.unique(group):
        rule = rules[index]
        own = scores[group == index]
        mixed = rule.p0 * rule.operation0(own) + rule.p1 * rule.operation1(own)
        ignored = rule.get("p_ignore", 0)
        positive[group == index] = ignored * rule.get("prediction_constant", 0) + (1 - ignored) * mixed
    return np.column_stack([1 - positive, positive]).clip(0, 1)
