"""A frozen LightGBM made fair and group-blind: `dr.Classifier` beside `dr.Linear` on its logit.

python scripts/studies/own_model.py [SPLITS]
"""

import sys
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import fit, show, timed
from lightgbm import LGBMClassifier
from sklearn.frozen import FrozenEstimator

import derand_torch as dr
from derand_torch.datasets import ADULT_CATEGORIES, ADULT_COLUMNS, EMBEDDED
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows

FN_COST = 5
CAP = 0.3
GAPS = {"tpr": 0.05, "positive_rate": 0.15}
AGE_BANDS = [0, 29, 49, 200]
SHARES = [0.4, 0.3, 0.3]  # of the rows: to fit LightGBM, to meet the constraints, to test


def people() -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The features, without sex; the labels; and the groups."""
    table = pd.read_csv(EMBEDDED / "adult.data.gz", names=ADULT_COLUMNS, skipinitialspace=True, na_values="?")
    group = table.groupby(["sex", pd.cut(table.age, AGE_BANDS)], observed=True).ngroup().to_numpy()
    X = table.astype(dict.fromkeys(ADULT_CATEGORIES, "category")).drop(columns=["sex", "fnlwgt", "income"])
    return X, (table.income == ">50K").to_numpy(int), group


def by_classifier(booster: Any, problem: dr.Problem, X: pd.DataFrame, y: Any, group: Any, rows: Any) -> Any:
    """Every row's decision, and the ensemble's probability of a positive one."""
    model = dr.Classifier(FrozenEstimator(booster), problem.constraints, problem.objective)
    explained = model.fit(X.iloc[rows], y[rows], group[rows])._as_model().explain(X)
    return explained.prediction.to_numpy(), explained.probability.to_numpy()


def by_linear(booster: Any, problem: dr.Problem, X: pd.DataFrame, y: Any, group: Any, rows: Any) -> Any:
    numbers = X.select_dtypes("number").assign(logit=booster.predict(X, raw_score=True))
    numbers = (numbers - numbers.iloc[rows].mean()) / numbers.iloc[rows].std()
    table = numbers.join(pd.get_dummies(X.select_dtypes("category")))
    x = torch.tensor(table.to_numpy(np.float32))
    train = Rows.of(x[rows], Labels.of(y[rows], group[rows]))
    _, post = fit(problem, train, dr.Auto(), steps=300)
    explained = post.models["auto"].explain(x)
    return explained.decision.numpy(), explained.probability.numpy()


def figures(decision: np.ndarray, chance: np.ndarray, y: np.ndarray, group: np.ndarray, rate: str) -> list:
    counted = y == 1 if rate == "tpr" else slice(None)
    by_group = pd.Series(decision[counted]).groupby(group[counted]).mean()
    cost = np.mean(FN_COST * (y > decision) + (decision > y))
    return [cost, decision.mean(), by_group.max() - by_group.min(), np.mean((chance > 0) & (chance < 1))]


def main(splits: int = 10) -> None:
    X, y, group = people()
    results = []
    for seed in range(splits):
        order = np.random.default_rng(seed).permutation(len(y))
        first, second, test = np.split(order, (np.cumsum(SHARES)[:-1] * len(y)).astype(int))
        booster = LGBMClassifier(n_jobs=1, verbose=-1, random_state=seed).fit(X.iloc[first], y[first])
        for rate, limit in GAPS.items():
            constraints = [dr.positive_rate() <= CAP, f"gap({rate}()) <= {limit}"]
            problem = dr.Problem(constraints, objective=dr.cost(fn=FN_COST, fp=1))
            for route in (by_classifier, by_linear):
                seconds, answers = timed(lambda: route(booster, problem, X, y, group, second))  # noqa: B023
                measured = figures(*(each[test] for each in (*answers, y, group)), rate)
                results.append([constraints[1], route.__name__, *measured, seconds])
    header = ["constraint", "route", "cost", "positive rate", "gap", "members disagree", "CPU seconds"]
    means = pd.DataFrame(results, columns=header).groupby(header[:2], sort=False).mean().reset_index()
    show(f"Adult's test rows, mean of {splits} splits", header, means.to_numpy().tolist())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
