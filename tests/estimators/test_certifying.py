"""A classifier is certified as its saved copy is."""

import numpy as np
import pandas as pd
import pytest
from helpers import people
from sklearn.naive_bayes import GaussianNB

import derand_torch as dr

X, Y, CODES = (column.numpy() for column in people(600))


def fitted(constraint, groups):
    return dr.Classifier(constraints=constraint, strategy=dr.Threshold(), smoothing=False).fit(X, Y, groups)


@pytest.mark.parametrize("names", [["A", "a"], [None, "NA"]])
def test_groups_that_a_file_would_merge_stay_apart(names, tmp_path):
    groups = pd.Series(np.array(names)[CODES], name="grade")
    model = fitted(f"positive_rate(grade='{names[1]}') <= 0.9", groups)
    dr.save(model, tmp_path / "model")
    for each in (model, dr.load(tmp_path / "model")):
        (check,) = dr.certify(each, X[1:], Y[1:], groups[1:]).constraints
        assert check.value == pytest.approx(model.predict(X[1:])[CODES[1:] == 1].mean())


def test_sensitive_columns_are_found_by_name():
    groups = pd.DataFrame({"female": CODES, "old": (X[:, 1] > 0).astype(int)})
    model = fitted("positive_rate(group='0 & 1') <= 0.99", groups)
    reordered = groups.assign(other=1)[["other", "old", "female"]]
    (check,) = dr.certify(model, X[1:], Y[1:], reordered[1:]).constraints
    chosen = (CODES == 0) & (X[:, 1] > 0)
    assert check.value == pytest.approx(model.predict(X[1:])[chosen[1:]].mean())


@pytest.mark.parametrize("estimator", [None, GaussianNB()])
def test_the_training_rows_are_noticed(estimator):
    model = dr.Classifier(estimator, "tpr() >= 0.8", strategy=dr.Threshold(), smoothing=False)
    model.fit(X[:400], Y[:400])
    with pytest.warns(dr.DerandWarning, match="trained on"):
        reused = dr.certify(model, X[:400][::-1], Y[:400][::-1])
    assert "too good" in str(reused.to_json()["assumptions"])
    assert "too good" not in str(dr.certify(model, X[400:], Y[400:]).to_json()["assumptions"])


def test_labels_that_spell_one_number_stay_apart():
    labels = np.array(["01", "1"], object)[Y]
    model = dr.Classifier(strategy=dr.Threshold(), smoothing=False).fit(X[:400], labels[:400])
    certificate = dr.certify(model, X[400:], labels[400:])
    assert certificate.objective.value == pytest.approx(1 - model.score(X[400:], labels[400:]))
