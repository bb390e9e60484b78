"""The league's rules and its contenders."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from league_tables import Split
from lightgbm import LGBMClassifier

import derand_torch as dr

SLACK = 0.02


class Answers(NamedTuple):
    """For each new row: its probability of being accepted, and whether the members disagree on it."""

    accepted: np.ndarray
    contested: np.ndarray | bool = False


Method = Callable[[Split], Answers]


class Result(NamedTuple):
    loss: float
    gap: float
    contested: float
    seconds: float


def costs(label: np.ndarray) -> dict[str, float]:
    """Where a label is rarer than a fifth, both labels count alike, or a constant answer would win."""
    share = label.mean()
    if min(share, 1 - share) >= 0.2:
        return {"fn": 1.0, "fp": 1.0}
    return {"fn": 0.5 / share, "fp": 0.5 / (1 - share)}


def play(method: Method, split: Split) -> Result:
    """The cost of the mistakes on the new rows, and the larger of their TPR and FPR gaps."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        accepted, contested = method(split)
    seconds = time.process_time() - start
    cost, positive = costs(split.label), split.new_label
    loss = np.mean(cost["fn"] * positive * (1 - accepted) + cost["fp"] * (1 - positive) * accepted)
    group = pd.factorize(split.new_group)[0]
    rates = (np.bincount(group, own * accepted) / np.bincount(group, own) for own in (positive, 1 - positive))
    return Result(loss, max(map(np.ptp, rates)), np.mean(contested), seconds)


def ours(constrained: bool = True, **settings: Any) -> Method:
    def method(split: Split) -> Answers:
        constraints = [dr.equalized_odds(SLACK)] if constrained else []
        model = dr.Classifier(None, constraints, dr.cost(**costs(split.label)), **settings)
        model.fit(split.x, split.label, split.group if constrained else None)
        decided = model._fitted_model().decide(split.new_x, explain=True)
        return Answers(decided.prediction.to_numpy(int), _is_split(decided.probability.to_numpy()))

    return method


def lightgbm(**settings: Any) -> Method:
    def method(split: Split) -> Answers:
        model = _booster(**settings).fit(_matrix(split.x), split.label)
        cost = costs(split.label)
        return Answers(
            1 * (model.predict_proba(_matrix(split.new_x))[:, 1] > cost["fp"] / sum(cost.values()))
        )

    return method


def fairlearn(split: Split) -> Answers:
    """Its bound is on each group against the whole, so half the slack gives the same pairwise gap."""
    from fairlearn.reductions import EqualizedOdds, ErrorRate, ExponentiatedGradient

    objective = ErrorRate(costs=costs(split.label))
    model = ExponentiatedGradient(_booster(), EqualizedOdds(difference_bound=SLACK / 2), objective=objective)
    model.fit(_matrix(split.x.fillna(_below_numbers(split.x))), split.label, sensitive_features=split.group)
    accepted = model._pmf_predict(_matrix(split.new_x.fillna(_below_numbers(split.x))))[:, 1]
    return Answers(accepted, _is_split(accepted))


def _booster(**settings: Any) -> LGBMClassifier:
    trees = {"n_estimators": 100, "learning_rate": 0.05, "num_leaves": 15, "min_child_samples": 40}
    return LGBMClassifier(**trees, n_jobs=1, verbose=-1, **settings)


def _matrix(x: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(x).to_numpy(float)


def _below_numbers(x: pd.DataFrame) -> pd.Series:
    """For Fairlearn, which takes no missing values."""
    return x.min(numeric_only=True) - 1


def _is_split(votes: np.ndarray) -> np.ndarray:
    return ~np.isclose(votes, votes.round())
