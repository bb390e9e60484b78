import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from derand_torch.conversion.user_estimator import by_name, fitted
from derand_torch.errors import DerandError
from derand_torch.rates.labels import Labels

X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["net pay", "debt", "age"])
Y = (X["net pay"] > X["debt"]).to_numpy(int)


def boosted():
    return lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)


@pytest.mark.parametrize("estimator", [boosted(), LogisticRegression(), make_pipeline(boosted())], ids=repr)
def test_an_estimator_gets_its_columns_by_name(estimator):
    frozen = FrozenEstimator(estimator.fit(X, Y))
    shuffled = X.assign(other=1.0)[["age", "other", "debt", "net pay"]]
    pd.testing.assert_frame_equal(by_name(frozen, shuffled), X)
    with pytest.raises(DerandError, match="fitted on a column 'debt', which X lacks"):
        by_name(frozen, X.rename(columns={"debt": "dept"}))


def test_without_names_on_either_side_columns_keep_their_places():
    array = X.to_numpy()
    assert by_name(boosted().fit(array, Y), X) is X
    assert by_name(boosted().fit(X, Y), array) is array


def test_a_column_that_the_pipeline_drops_may_be_absent():
    steps = make_column_transformer((StandardScaler(), ["net pay", "debt"]))
    pipeline = make_pipeline(steps, LogisticRegression()).fit(X, Y)
    given = by_name(pipeline, X[["debt", "net pay"]])
    np.testing.assert_array_equal(pipeline.predict_proba(given), pipeline.predict_proba(X))


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda texts: pd.Series(texts, range(200, 0, -1))])
def test_a_pipeline_is_fitted_on_texts(form):
    texts = form([f"a {'good' if label else 'poor'} payer" for label in Y])
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    model, held_out = fitted(pipeline, [0, 1], texts, Labels.of(Y), None, seed=0, arguments={})
    np.testing.assert_array_equal(held_out.argmax(1), Y)
    np.testing.assert_allclose(model.probabilities(texts), pipeline.fit(texts, Y).predict_proba(texts))
