import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from helpers import people
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import derand_torch as dr
from derand_torch.app.cli import main
from derand_torch.estimators.certifying import certify

PARITY = "gap(positive_rate()) <= 0.03"
QUICK = {"strategy": dr.Threshold(), "smoothing": False}


def light():
    return LGBMClassifier(n_estimators=15, num_leaves=8, n_jobs=1, verbose=-1)


@pytest.fixture(scope="module")
def typed(loans):
    """With text, dates, intervals and nullable columns too."""
    frame, y, _, sex = loans
    frame = frame.assign(
        region=frame.region.astype("str").where(frame.region.notna()),
        seconds=pd.to_datetime(frame.seconds * 1000 - 1.699e12, unit="s"),
        band=pd.cut(frame.debt, 3),
        children=pd.array(np.where(frame.debt > 1, None, 2), "Int64"),
        owner=frame.owner.astype("boolean").mask(frame.debt < -1),
    )
    return frame, pd.Series(np.array(["no", "yes"])[y], name="repaid"), pd.Series(sex, name="sex")


@pytest.fixture(scope="module")
def boosted(typed):
    return dr.Classifier(constraints=PARITY, smoothing=False).fit(*typed)


@pytest.fixture(scope="module")
def converted(loans):
    frame, y, _, sex = loans
    frozen = FrozenEstimator(light().fit(frame[:600], y[:600]))
    return dr.Classifier(frozen, [dr.equalized_odds(0.03)]).fit(frame[600:], y[600:], sex[600:])


@pytest.fixture(scope="module")
def numbers(loans):
    frame, y, _, sex = loans
    return frame[["income", "debt", "owner"]].fillna(2).to_numpy(float), y, sex


def test_scikit_learn_s_own_checks():
    results = check_estimator(dr.Classifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_typed_frame_keeps_every_column_and_its_type(boosted, typed):
    frame, y, sex = typed
    decisions = boosted.predict(frame)
    assert demographic_parity_difference(y == "yes", decisions == "yes", sensitive_features=sex) <= 0.03
    assert boosted.score(frame, y) > 0.75
    assert (boosted.predict_score(frame) > 0.5).tolist() != (decisions == "yes").tolist()
    assert log_loss(y, boosted.predict_score(frame)) < 0.45
    schema = boosted._as_model().schema
    types = ["number", "number", "date", "category", "boolean", "category", "number"]
    assert schema.input_types == dict(zip(frame, types, strict=True))
    assert set(schema.features[3].levels) == {"NA", "EU", "eu", "?", "01", "1"}
    assert boosted._as_model().problem.levels["group"] == ["Female", "Male"]


def test_a_row_gets_one_decision_alone_in_a_batch_and_after_pickling(boosted, typed):
    frame = typed[0][:40]
    alone = [boosted.predict(frame[row : row + 1])[0] for row in range(40)]
    assert alone == pickle.loads(pickle.dumps(boosted)).predict(frame[::-1])[::-1].tolist()


@pytest.mark.parametrize("name", ["boosted", "converted"])
def test_a_saved_model_decides_alike_from_python_and_from_a_file(request, name, typed, loans, tmp_path):
    model = request.getfixturevalue(name)
    frame = typed[0] if name == "boosted" else loans[0]
    dr.save(model, tmp_path / "model")
    loaded = dr.load(tmp_path / "model")
    assert (loaded.predict(frame) == model.predict(frame)).all()
    assert np.allclose(loaded.predict_score(frame), model.predict_score(frame))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    files = [str(tmp_path / each) for each in ("model", "rows.csv", "out.csv")]
    main(["predict", *files[:2], "--out", files[2], "--reasons", "1"])
    written = pd.read_csv(files[2])
    assert (written.prediction == model.predict(frame)).all()
    assert written.reason_1.mode()[0] == "income"


def test_a_model_of_an_unnamed_array_reads_arrays_and_files(numbers, tmp_path):
    X, y, sex = numbers
    X = X.astype(np.float32)
    model = dr.Classifier(LogisticRegression(), PARITY, strategy=dr.Hashing()).fit(X, y, sex)
    files = [str(tmp_path / each) for each in ("model", "rows.csv", "out.csv")]
    dr.save(model, files[0])
    for rows in (X, X.tolist(), sparse.csr_matrix(X), pd.DataFrame(X)):
        assert (dr.load(files[0]).predict(rows) == model.predict(X)).all()
    pd.DataFrame(X).to_csv(files[1], index=False)
    main(["predict", *files[:2], "--out", files[2]])
    assert (pd.read_csv(files[2]).prediction == model.predict(X)).all()


def test_loading_needs_no_boosting_library(converted, tmp_path):
    dr.save(converted, tmp_path / "model")
    program = (
        "import sys, derand_torch as dr; dr.load(sys.argv[1]).predict([[0.5, 0, 1.7e9, 'EU', True]]);"
        "assert not {'lightgbm', 'xgboost', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)


def test_a_saved_model_finds_its_labels_and_groups_for_a_certificate(boosted, typed):
    frame, y, sex = (part[::2] for part in typed)
    gap = demographic_parity_difference(y == "yes", boosted.predict(frame) == "yes", sensitive_features=sex)
    by_name = certify(boosted._as_model(), pd.concat([frame, y, sex], axis=1))
    for certificate in (by_name, certify(boosted, frame, y, sex)):
        assert certificate.constraints[0].value == pytest.approx(gap)


def test_a_frozen_model_keeps_its_scores(converted, loans):
    frame = loans[0]
    assert converted.estimator_.estimator is converted.estimator.estimator
    assert np.allclose(
        converted.predict_score(frame), converted.estimator.predict_proba(frame)[:, 1], atol=1e-5
    )


@pytest.mark.parametrize(
    "estimator",
    [LogisticRegression(), GradientBoostingClassifier(n_estimators=5), light(), RidgeClassifier()],
)
def test_an_estimator_that_cannot_take_the_frame_is_fitted_on_its_encoding(estimator, typed, tmp_path):
    frame, y, sex = typed
    model = dr.Classifier(estimator, PARITY, **QUICK).fit(frame, y, sex)
    assert not hasattr(estimator, "classes_")
    assert log_loss(y, model.predict_score(frame)) < 0.6
    dr.save(model, tmp_path / "model")
    assert (dr.load(tmp_path / "model").predict(frame) == model.predict(frame)).all()


def test_a_forest_is_constrained_on_rows_it_has_not_seen_and_works_in_memory(numbers, tmp_path):
    X, y, _ = numbers
    forest = RandomForestClassifier(20)
    model = dr.Classifier(forest, "tpr() >= 0.92", smoothing=False).fit(X[:800], y[:800])
    assert recall_score(y[800:], model.estimator_.predict(X[800:])) < 0.82
    assert recall_score(y[800:], model.predict(X[800:])) > 0.88
    assert (model.predict_score(X) == model.estimator_.predict_proba(X)[:, 1]).all()
    assert (pickle.loads(pickle.dumps(model)).predict(X[::-1]) == model.predict(X)[::-1]).all()
    with pytest.raises(dr.DerandError, match="RandomForestClassifier is not among the models"):
        dr.save(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_an_estimator_with_decisions_alone(numbers):
    X, y, sex = numbers
    voting = FrozenEstimator(VotingClassifier([("near", KNeighborsClassifier(25))]).fit(X, y))
    decisions = dr.Classifier(voting, PARITY, smoothing=False).fit(X, y, sex).predict(X)
    assert demographic_parity_difference(y, decisions, sensitive_features=sex) <= 0.03
    assert (decisions == y).mean() > 0.65


@pytest.mark.parametrize("estimator", [None, "xgboost"])
def test_three_classes_with_names(loans, estimator):
    frame, _, y, sex = loans
    if estimator:
        estimator = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, max_depth=2, n_jobs=1)
    names = np.array(["low", "medium", "high"])[y]
    constraint = "gap(positive_rate(label='high')) <= 0.03"
    model = dr.Classifier(estimator, constraint, smoothing=False).fit(frame, names, sex)
    decisions = model._as_model().predict(frame)
    assert demographic_parity_difference(y, decisions == "high", sensitive_features=sex) <= 0.05
    assert (decisions == names).mean() > 0.5
    assert (model.classes_[model.predict_score(frame).argmax(1)] == names).mean() > 0.5


def test_several_sensitive_columns_and_their_intersection(numbers):
    X, y, sex = numbers
    groups = pd.DataFrame({"sex": sex, "owner": X[:, 2].astype(int)})
    constraints = ["gap(positive_rate()) <= 0.1", "tpr(sex='Female') >= 0.8"]
    decisions = dr.Classifier(None, constraints, smoothing=False).fit(X, y, groups).predict(X)
    assert demographic_parity_difference(y, decisions, sensitive_features=groups) <= 0.1
    assert recall_score(y[sex == "Female"], decisions[sex == "Female"]) >= 0.8


def test_the_positive_label_may_be_the_lesser(numbers):
    X, y, _ = numbers
    frozen = FrozenEstimator(LogisticRegression().fit(X, y))
    model = dr.Classifier(frozen, "tpr() >= 0.95", positive=0, smoothing=False).fit(X, y)
    assert recall_score(y, model._as_model().predict(X), pos_label=0) >= 0.95
    assert np.allclose(model.predict_score(X), frozen.predict_proba(X)[:, 0], atol=1e-4)


def test_weights_count_as_repeated_rows_do(numbers):
    X, y, sex = numbers
    weight = np.where(X[:, 1] > 0, 4, np.arange(len(y)) % 2)
    model = dr.Classifier(
        FrozenEstimator(LogisticRegression().fit(X, y)), dr.equalized_odds(0.03), smoothing=False
    )
    decisions = model.fit(X, y, sex, weight).predict(X)
    y, decisions, sex = (np.repeat(column, weight) for column in (y, decisions, sex))
    assert equalized_odds_difference(y, decisions, sensitive_features=sex) <= 0.03


def test_weights_reach_the_last_step_of_a_pipeline(numbers):
    X, y, _ = numbers
    steps = make_pipeline(StandardScaler(), LogisticRegression())
    with sklearn.config_context(enable_metadata_routing=True):
        model = dr.Classifier(steps, **QUICK).fit(X, y, sample_weight=1 + 4 * y)
    steps.fit(X, y, logisticregression__sample_weight=1 + 4 * y)
    assert np.allclose(model.predict_score(X), steps.predict_proba(X)[:, 1], atol=1e-4)


def test_in_a_pipeline_in_a_search_with_routing(loans):
    frame, y, _, sex = loans
    columns = make_column_transformer(
        (OneHotEncoder(), ["region"]), (SimpleImputer(), ["income"]), sparse_threshold=1
    )
    assert sparse.issparse(clone(columns).fit_transform(frame))
    steps = make_pipeline(columns, dr.Classifier(**QUICK))
    grid = {"classifier__constraints": [[dr.demographic_parity(0.0)], [dr.demographic_parity(0.5)]]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(steps, grid, cv=2, error_score="raise").fit(frame, y, sensitive_features=sex)
    assert search.best_index_ == 1
    importance = permutation_importance(search, frame, y, n_repeats=1, random_state=0).importances_mean
    assert importance.argmax() == 0
    assert importance[1] == 0


def test_confidence_leaves_a_margin(numbers):
    X, y, _ = numbers
    model = dr.Classifier(LogisticRegression(), "tpr() >= 0.85", confidence=0.95).fit(X, y)
    assert recall_score(y, model.predict(X)) > 0.865


def test_the_advice_for_rows_decided_by_lot_works():
    X, y, sex = (column.numpy() for column in people(1500))
    scorer = LogisticRegression().fit(X, y)
    constraints = dr.equalized_odds(0.02)
    with pytest.warns(
        dr.DerandWarning, match=r"by lot. dr.Classifier\(FrozenEstimator\(model\), constraints\)"
    ):
        lottery = dr.from_scorer(scorer, X, y, sex, problem=dr.Problem(constraints))
    model = dr.Classifier(FrozenEstimator(scorer), constraints).fit(X, y, sex)
    assert model._as_model().explain(X).probability.between(0, 1, "neither").mean() < 0.2
    assert model.score(X, y) > (lottery.predict(X) == y).mean() + 0.03


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (-1, "-1 in row 7"),
        (np.nan, "nan in row 7"),
        (None, "None in row 7"),
        (0, "zero in every row, from row 0"),
    ],
)
def test_a_bad_weight_names_its_row(numbers, weight, message):
    X, y, _ = numbers
    weights = [weight if row == 7 or weight == 0 else 1 for row in range(len(y))]
    with pytest.raises(dr.DerandError, match=message):
        dr.Classifier(LogisticRegression()).fit(X, y, sample_weight=weights)
    with pytest.raises(dr.DerandError, match=message):
        dr.from_scorer(lambda rows: rows[:, 0], X, y, problem=dr.Problem(), sample_weight=weights)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dr.Classifier(constraints=PARITY), r"sensitive_features=\.\.\."),
        (dr.Classifier([PARITY]), r"passed as constraints=\["),
        (dr.Classifier(LogisticRegression), "must be a scikit-learn classifier"),
        (dr.Classifier(strategy="varbin"), "is not a strategy"),
        (dr.Classifier(confidence=95), "confidence must be"),
        (dr.Classifier(positive="yes"), "is not a label"),
    ],
)
def test_bad_settings(numbers, model, message):
    with pytest.raises(dr.DerandError, match=message):
        model.fit(*numbers[:2])


def test_warnings_of_what_was_probably_not_meant(numbers):
    X, y, sex = (part[:200] for part in numbers)
    frame = pd.DataFrame({"income": X[:, 0], "sex": sex, "name": [f"n{row}" for row in range(200)]})
    model = dr.Classifier(KNeighborsClassifier().fit(X, y), PARITY, **QUICK)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(frame, y, frame.sex, np.ones(200))
    said = " ".join(str(each.message) for each in caught)
    for words in (
        "read the group itself",
        "FrozenEstimator(model)",
        "no sample_weight",
        "'name' occurs twice",
    ):
        assert words in said
