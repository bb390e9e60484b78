"""A classifier and its saved copy count the same rows in each group."""

import numpy as np
import pandas as pd
import pytest
from helpers import people

import derand_torch as dr

X, Y, CODES = (column.numpy() for column in people(600))


def fitted(constraint, groups):
    return dr.Classifier(constraints=constraint, strategy=dr.Threshold(), smoothing=False).fit(X, Y, groups)


@pytest.mark.parametrize("names", [["A", "a"], [None, "NA"]])
def test_groups_that_a_file_would_merge_stay_apart(names, tmp_path):
    groups = pd.Series(np.array(names)[CODES], name="grade")
    with pytest.warns(dr.DerandWarning, match="count as one"):
        model = fitted(f"positive_rate(grade='{names[1]}') <= 0.9", groups)
    dr.save(model, tmp_path / "model")
    for each in (model, dr.load(tmp_path / "model")):
        (check,) = dr.certify(each, X[1:], Y[1:], groups[1:]).constraints
        assert check.value == pytest.approx(model.predict(X[1:])[CODES[1:] == 1].mean())


def test_sensitive_columns_are_found_by_name():
    groups = pd.DataFrame({"female": CODES, "old": (X[:, 1] > 0).astype(int)})
    model = fitted("positive_rate(group='0 & 1') <= 0.99", groups)
    (check,) = dr.certify(model, X, Y, groups.assign(other=1)[["other", "old", "female"]]).constraints
    assert check.value == pytest.approx(model.predict(X)[(CODES == 0) & (X[:, 1] > 0)].mean())
