"""A table with every kind of column, whose names and values are hard to quote, and models of it."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import derand_torch as dr

JOB = 'the "job" o\'clock'
INCOME = "revenu\\année, `net` [€]: 5% ?"
DATE = "order.by"
JOBS = [
    "O'Brien",
    'a "b"',
    "C:\\new\\",
    "café",
    "SELECT",
    "x'); -- y",
    "${java:os}",
    "50%_{a}",
    "a\nb",
    "東京",
]
LABELS = np.array(["don't", "grant \\ now"])


def columns(rows, seed=0):
    """The columns, and log odds that depend on each of them."""
    random = np.random.default_rng(seed)
    job = random.integers(len(JOBS), size=rows)
    seconds = random.integers(-2 * 10**8, 2 * 10**9, rows)
    X = pd.DataFrame(
        {
            INCOME: random.normal(size=rows).round(2),
            JOB: pd.array(np.array(JOBS)[job], "string"),
            DATE: pd.to_datetime(seconds, unit="s"),
            "from": random.integers(10, size=rows) + 10**9,
            "null": pd.array(random.random(rows) < 0.5, "boolean"),
            "owner": pd.array(random.choice(["Yes", "No"], rows), "string"),
            "single": random.normal(size=rows).astype(np.float32),
        }
    )
    log_odds = X[INCOME] + 2 * (job % 2) + seconds / 1e9 + X["from"] % 10 / 5 - X["null"] + X["single"]
    log_odds += (X["owner"] == "Yes").astype(int)
    for name in (INCOME, JOB, DATE, "null", "owner"):
        X[name] = X[name].mask(is_missing := random.random(rows) < 0.06)
        log_odds += 1.5 * is_missing
    return X, log_odds.to_numpy(float) - log_odds.mean()


def applicants(rows=1500):
    X, log_odds = columns(rows)
    random = np.random.default_rng(1)
    group = (X["single"] + random.normal(size=rows) > 0).to_numpy(int)
    return X, LABELS[(log_odds + random.logistic(size=rows) > 0).astype(int)], group


def spoiled(X, unseen=0.05):
    """With unseen values, and with missing ones in every column."""
    random = np.random.default_rng(2)
    X = X.copy()
    for name in X.select_dtypes("string").columns.drop("owner", errors="ignore"):
        X[name] = X[name].mask(random.random(len(X)) < unseen, "never 'seen' \\")
    return X.mask(random.random(X.shape) < 0.03)


def strangers():
    return spoiled(columns(1500, seed=3)[0])


def trees():
    return LGBMClassifier(n_estimators=15, num_leaves=8, n_jobs=1, verbose=-1)


def distilled(estimator=None):
    return dr.Classifier(estimator, dr.demographic_parity(0.1), strategy=dr.Distill())


@cache
def fitted(kind):
    X, y, group = applicants()
    estimator = None
    if kind == "lightgbm":  # it takes no dates, and no quotes in a name
        X = X.assign(job=X[JOB].astype("category"))[["job", "from", "single"]]
        estimator = trees()
    if kind == "logistic":
        X = X.astype({JOB: object}).fillna({JOB: np.nan})[[JOB, INCOME, "from", "single"]]
        numbers = make_pipeline(SimpleImputer(), StandardScaler())
        encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [JOB]), remainder=numbers)
        estimator = make_pipeline(encoder, LogisticRegression())
    with warnings.catch_warnings(action="ignore"):
        return distilled(estimator).fit(X, y, group)
