"""The same rows train the same model, in whatever order they come."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import TimeSeriesSplit

import derand_torch as dr

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

SUBSAMPLED = LGBMClassifier(n_estimators=10, subsample=0.5, subsample_freq=1, n_jobs=1, verbose=-1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"strategy": dr.Distill()}, {"strategy": dr.VarBin(), "confidence": 0.8}, {"estimator": SUBSAMPLED}],
    ids=["default", "distill", "confidence", "lightgbm"],
)
def test_shuffling_the_training_rows_changes_no_score_or_decision(loans, settings):
    frame, y, _, sex = loans
    frame = frame.assign(branch=[f"b{row % 20}" for row in range(len(y))])  # levels that are equally common
    weight = 1 + np.arange(len(y)) % 3 / 7
    answers = []
    for rows in (np.arange(800), np.random.default_rng(0).permutation(800)):
        model = dr.Classifier(constraints=dr.equalized_odds(0.05), **settings)
        model.fit(frame.iloc[rows], y[rows], sex[rows], weight[rows])
        answers.append([model.predict(frame), model.predict_score(frame)])
    np.testing.assert_array_equal(*answers)


def test_an_estimator_that_splits_rows_by_time_gets_them_in_their_order(loans):
    frame, y, *_ = loans
    X = frame[["debt"]].to_numpy()
    estimator = LogisticRegressionCV(Cs=3, cv=TimeSeriesSplit(2))
    model = dr.Classifier(estimator, strategy=dr.Threshold()).fit(X, y)
    np.testing.assert_array_equal(model.estimator_.scores_[1], estimator.fit(X, y).scores_[1])
