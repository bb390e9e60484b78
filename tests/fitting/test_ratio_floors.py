"""A floor on precision, against every cut of the same score."""

import numpy as np
import pytest
from helpers import people
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, precision_score, recall_score

import derand_torch as dr

pytestmark = pytest.mark.filterwarnings("error:The constraints cannot all be met")


@pytest.mark.parametrize("floor", [0.9, 0.97, 1.0])
@pytest.mark.parametrize("route", ["frozen", "boosted", "from_scorer"])
def test_recall_is_that_of_the_best_cut(route, floor):
    X, y, _ = (column.numpy() for column in people(2000))
    scorer = LogisticRegression().fit(X[:300], y[:300])
    constraint, objective = f"precision() >= {floor}", "maximize recall()"
    if route == "from_scorer":
        model = dr.from_scorer(scorer, X, y, problem=dr.Problem(constraint, objective=objective))
    else:
        estimator = FrozenEstimator(scorer) if route == "frozen" else None
        model = dr.Classifier(estimator, constraint, objective).fit(X, y)
    scores = model.predict_score(X) if route == "boosted" else scorer.decision_function(X)
    precision, recall, _ = precision_recall_curve(y, scores)
    decisions = model.predict(X)
    assert precision_score(y, decisions) >= floor
    assert recall_score(y, decisions) >= np.max(recall[precision >= floor]) - 0.005
