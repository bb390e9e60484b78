"""Made-up applicants, and the estimators and measures that the tests of one cut share."""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import derand_torch as dr

NUMBERS = ["income", "debt", "zip"]
PARITY = dr.demographic_parity(0.03)


def applicants(rows=2500, seed=0, groups=2):
    """The label falls again at the highest incomes, so that monotone constraints bind."""
    random = np.random.default_rng(seed)
    group = random.integers(groups, size=rows)
    shift = group / (groups - 1)
    X = pd.DataFrame(
        {
            "income": random.normal(size=rows) + shift,
            "debt": random.normal(size=rows),
            "zip": random.normal(size=rows) + 2 * shift,
            "job": pd.Categorical(random.choice(["clerk", "cook", "pilot"], rows)),
        }
    )
    log_odds = 2 * np.sin(X.income) - X.debt + (X.job == "pilot") - 0.5
    y = (log_odds + random.logistic(size=rows) > 0).astype(int).to_numpy()
    X.loc[random.random(rows) < 0.05, "income"] = np.nan
    X.loc[random.random(rows) < 0.05, "job"] = np.nan
    return X, y, group


def strangers(rows=60):
    X = applicants(rows, seed=2)[0].astype({"job": object})
    X.loc[::5, "job"] = "astronaut"
    X.loc[::7, "debt"] = np.nan
    X.loc[::11, "zip"] = 1e6
    return X


def lightgbm(**settings):
    return LGBMClassifier(**{"n_estimators": 25, "num_leaves": 8, "n_jobs": 1, "verbose": -1} | settings)


def prepared(last, encoder=None):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(ColumnTransformer([("job", encoder, ["job"]), ("numbers", numbers, NUMBERS)]), last)


def distilled(estimator=None, constraints=PARITY, **settings):
    return dr.Classifier(estimator, constraints, strategy=dr.Distill(), **settings)


def gap(accepted, group, weight=None):
    weight = np.ones(len(group)) if weight is None else weight
    return np.ptp(np.bincount(group, accepted * weight) / np.bincount(group, weight))


def along(method, column):
    """`[values, rows]`: what a method gives the strangers as one column rises."""
    values = [-1e9, *np.linspace(-4, 5, 100), 1e9]
    X = strangers()
    copies = X.iloc[np.tile(np.arange(len(X)), len(values))].assign(**{column: np.repeat(values, len(X))})
    return method(copies).reshape(len(values), -1)
