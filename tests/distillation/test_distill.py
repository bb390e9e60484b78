"""One score with one cut, through `dr.Classifier`."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from lending import NUMBERS, PARITY, along, applicants, distilled, gap, lightgbm, prepared, strangers
from lightgbm import early_stopping
from safetensors.numpy import load_file
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, PolynomialFeatures
from xgboost import XGBClassifier

import derand_torch as dr

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")


@pytest.fixture(scope="module", params=["boosted", "lightgbm", "linear"])
def model(request):
    estimator = {"boosted": None, "lightgbm": lightgbm(), "linear": prepared(LogisticRegression())}
    with warnings.catch_warnings(action="ignore"):
        return distilled(estimator[request.param]).fit(*applicants())


def test_the_constraint_holds_on_new_rows_at_about_the_cost_of_auto(model):
    auto = clone(model).set_params(strategy=None).fit(*applicants())
    X, y, group = applicants(20_000, seed=1)
    assert gap(model.predict(X), group) < 0.06 < gap(y, group)
    assert (model.predict(X) != y).mean() < (auto.predict(X) != y).mean() + 0.01


def test_the_decision_is_a_cut_on_a_calibrated_score(model):
    X, y, _ = applicants(20_000, seed=1)
    margin, score, accepted = model.decision_function(X), model.predict_score(X), model.predict(X) == 1
    assert np.array_equal(margin > 0, accepted)
    assert score[~accepted].max() <= score[accepted].min()
    assert (np.diff(score[margin.argsort()]) >= 0).all()
    refitted = LogisticRegression().fit(margin[:, None], y).predict_proba(margin[:, None])
    assert log_loss(y, score) < log_loss(y, refitted) + 0.005


def test_the_saved_files_hold_one_scorer_and_a_cut(model, tmp_path):
    dr.save(model, tmp_path / "m")
    document = json.loads((tmp_path / "m/model.json").read_text())
    module = document["content"]["module"]
    assert document["format_version"] == 3
    assert set(module) == {"$", "scorer", "cut"}
    assert set(document["content"]["origin"]) <= {"note", "calibration", "trained_on", "profile"}
    tensors = {
        name.partition("/scorer/")[2]: each
        for name, each in load_file(tmp_path / "m/weights.safetensors").items()
    }
    X = strangers()
    loaded = dr.load(tmp_path / "m")
    x = loaded.encode(X)[0].numpy()
    by_format = sums_of_trees if module["scorer"]["$"] == "trees" else sums_of_weights
    assert np.array_equal(by_format(module["scorer"], tensors, x) - module["cut"], model.decision_function(X))
    assert not tensors  # deciding has used all there is
    assert np.array_equal(loaded.decision_function(X), model.decision_function(X))
    assert np.allclose(loaded.predict_score(X), model.predict_score(X), atol=1e-8)


def sums_of_weights(scorer, tensors, x):
    """As docs/format.md says."""
    assert tensors["weight"].shape == tensors.pop("mean").shape == x.shape[1:]
    limit = 2 ** scorer["grid"]["bits"]
    whole = (x * tensors.pop("grid/scale")).clip(-limit, limit).round().astype(np.int64)
    return whole @ tensors.pop("weight") * tensors.pop("unit")


def sums_of_trees(scorer, tensors, x):
    """As docs/format.md says."""
    assert tensors.pop("leaf_rows").shape == tensors["nodes/leaf"].shape
    hot = [
        x[:, start : start + width] @ np.arange(1, width + 1) for start, width in scorer["columns"]["runs"]
    ]
    values = np.column_stack([x[:, tensors.pop("columns/numbers")], *hot]) / tensors.pop("steps")
    columns, counts, thresholds, codes, leaves = (
        iter(tensors.pop(f"nodes/{name}")) for name in ("column", "code_count", "threshold", "code", "leaf")
    )

    def tree(column):
        if column < 0:
            return next(leaves)
        count = next(counts)
        own = values[:, column]
        is_left = own <= next(thresholds) if count < 0 else np.isin(own, [next(codes) for _ in range(count)])
        return np.where(is_left, tree(next(columns)), tree(next(columns)))

    return sum(map(tree, columns)) * 2.0**-24


def test_a_row_gets_the_same_margin_alone_and_after_pickling(model):
    X = strangers(12)
    alone = [model.decision_function(X.iloc[[row]])[0] for row in range(len(X))]
    assert alone == pickle.loads(pickle.dumps(model)).decision_function(X).tolist()


def test_contributions_add_up_to_the_margin_and_give_the_reasons(model, tmp_path):
    X = strangers()
    parts = model.contributions(X)
    assert list(parts) == [*X, "(baseline)"]
    assert np.allclose(parts.sum(axis=1), model.decision_function(X), atol=1e-9)
    dr.save(model, tmp_path / "m")
    table = dr.load(tmp_path / "m").decide(X, reasons=2)
    towards = parts[list(X)].mul(2 * table.prediction - 1, axis=0)
    pushed = towards.max(axis=1) > 0
    assert table.reason_1.tolist() == towards.idxmax(axis=1).where(pushed, "").tolist()
    assert np.allclose(table.contribution_1[pushed].abs(), towards.max(axis=1)[pushed])


def test_contributions_are_lightgbms_own_shapley_values():
    X, y, _ = applicants()
    booster = lightgbm(num_leaves=20).fit(X, y)
    parts = distilled(FrozenEstimator(booster), ()).fit(X, y).contributions(X[:300])
    assert np.allclose(parts[list(X)], booster.predict(X[:300], pred_contrib=True)[:, :-1], atol=1e-5)


ORDINAL = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1)
ASKED = {"income": 1, "debt": -1}


@pytest.mark.parametrize(
    ("estimator", "monotone"),
    [
        (None, ASKED),
        (lightgbm(), ASKED),
        (lightgbm(monotone_constraints=[1, 0, 0, 0]), {"debt": -1}),
        (lightgbm(monotone_constraints=[1, -1, 0, 0]), None),
        (prepared(GradientBoostingClassifier(n_estimators=40)), ASKED),
        (
            prepared(XGBClassifier(n_estimators=15, n_jobs=1, monotone_constraints=(1, 1, -1, 0)), ORDINAL),
            None,
        ),
        (HistGradientBoostingClassifier(max_iter=15, monotonic_cst=ASKED), None),
        (prepared(LogisticRegression()), ASKED | {"zip": 1}),
    ],
)
def test_monotone_holds_on_every_input(estimator, monotone):
    model = distilled(estimator, monotone=monotone).fit(*applicants())
    for column, direction in (ASKED | (monotone or {})).items():
        for method in (model.decision_function, model.predict_score, model.predict):
            assert (direction * np.diff(along(method, column), axis=0) >= 0).all()
    X, y, group = applicants(10_000, seed=1)
    assert gap(model.predict(X), group) < 0.07
    assert (model.predict(X) == y).mean() > 0.63


def test_without_monotone_these_rows_breach_it():
    margins = along(distilled().fit(*applicants()).decision_function, "income")
    assert (np.diff(margins, axis=0) < 0).any()


def test_inherited_directions_follow_the_positive_label():
    with pytest.warns(dr.DerandWarning, match="a greater 'income' can only lower the score of 0"):
        model = distilled(lightgbm(monotone_constraints=[1, 0, 0, 0]), positive=0).fit(*applicants())
    steps = np.diff(along(model.predict_score, "income"), axis=0)
    assert steps.min() < steps.max() == 0


def test_a_wrong_sign_of_a_frozen_linear_model_is_set_right():
    X, y, group = applicants()
    frozen = FrozenEstimator(prepared(LogisticRegression()).fit(X, y))
    model = distilled(frozen, (), monotone={"debt": 1}).fit(X, y, group)
    assert (np.diff(along(model.decision_function, "debt"), axis=0) >= 0).all()
    assert np.ptp(along(model.decision_function, "income")) > 0


@pytest.mark.parametrize(
    ("estimator", "monotone"),
    [
        (None, {"income": 1}),
        (lightgbm(monotone_constraints=[1, 0, 0]), None),
        (RandomForestClassifier(5, max_depth=3, monotonic_cst=[1, 0, 0]), None),
    ],
)
def test_other_strategies_say_that_they_do_not_keep_monotone(estimator, monotone):
    X, y, group = applicants(600)
    with pytest.warns(dr.DerandWarning, match=r"auto does not keep.*dr\.Distill\(\)"):
        dr.Classifier(estimator, PARITY, monotone=monotone).fit(X[NUMBERS].fillna(0), y, group)


@pytest.mark.parametrize("last", [lightgbm(), LogisticRegression()])
def test_the_correction_reads_only_the_estimators_columns(last):
    X, y, group = applicants()
    picked = ColumnTransformer([("kept", SimpleImputer(), ["income", "debt"])])
    model = distilled(FrozenEstimator(make_pipeline(picked, last).fit(X, y))).fit(X, y, group)
    assert gap(model.predict(X), group) <= 0.03
    assert np.array_equal(model.decision_function(X), model.decision_function(X.assign(zip=0.0, job="cook")))
    assert not model.contributions(X[:200])[["zip", "job"]].to_numpy().any()


def test_weights_costs_and_many_groups():
    X, y, group = applicants(6000, groups=6)
    weight = np.where(X.debt > 0, 4.0, 1.0)
    frozen = FrozenEstimator(lightgbm().fit(*applicants(seed=5)[:2]))
    model = distilled(frozen, objective=dr.cost(fn=1, fp=3), smoothing=False).fit(X, y, group, weight)
    accepted = model.predict(X)
    assert gap(accepted, group, weight) <= 0.03
    assert np.average(np.where(y, 1 - accepted, 3 * accepted), weights=weight) < 0.9 * np.average(
        y, weights=weight
    )


def test_a_floor_on_precision_gets_the_recall_of_the_best_cut():
    X, y, _ = applicants()
    booster = lightgbm().fit(*applicants(seed=5)[:2])
    accepted = (
        distilled(FrozenEstimator(booster), "precision() >= 0.9", objective=dr.recall()).fit(X, y).predict(X)
    )
    score = booster.predict_proba(X)[:, 1]
    best = max(y[score >= cut].sum() for cut in np.unique(score) if y[score >= cut].mean() >= 0.9)
    assert y[accepted == 1].mean() >= 0.9
    assert y[accepted == 1].sum() >= 0.98 * best


def test_a_confidence_leaves_room_on_new_rows():
    X, _, group = applicants(20_000, seed=1)
    gaps = [
        gap(
            distilled(None, dr.demographic_parity(0.08), confidence=level).fit(*applicants()).predict(X),
            group,
        )
        for level in (None, 0.95)
    ]
    assert gaps[1] < min(0.08, gaps[0] - 0.01)


@pytest.mark.parametrize("estimator", [None, lightgbm(), LogisticRegression()])
def test_a_limit_that_equal_rows_put_out_of_reach_is_reported(estimator):
    X = pd.DataFrame({"grade": np.repeat([0, 1], [600, 400])})
    y = np.random.default_rng(0).random(1000) < 0.2 + 0.6 * X.grade
    model = distilled(estimator, ["positive_rate() >= 0.5", "positive_rate() <= 0.6"])
    with pytest.warns(dr.DerandWarning, match=r"nearest value .* is 0\.4000\. 600 rows .*strategy=hashing"):
        model.fit(X, y)
    assert model.predict(X).mean() == 0.4


class Untrainable(MLPClassifier):
    def fit(self, X, y):
        raise AssertionError("It was to be refused before training.")


class UntrainableLinear(LogisticRegression):
    fit = Untrainable.fit


@pytest.mark.parametrize(
    ("settings", "classes", "message"),
    [
        ({"estimator": Untrainable()}, 2, "a Untrainable is not among"),
        ({"estimator": make_pipeline(PolynomialFeatures(), UntrainableLinear())}, 2, "PolynomialFeatures"),
        ({"estimator": UntrainableLinear()}, 3, "has 3 classes"),
        ({"estimator": UntrainableLinear(), "monotone": {"incme": 1}}, 2, "no feature.*income"),
        ({"estimator": UntrainableLinear(), "monotone": {"income": "up"}}, 2, "Give 1 if"),
        ({"estimator": UntrainableLinear(), "monotone": [1, 0, 0, 0]}, 2, "maps columns"),
        ({"estimator": UntrainableLinear(), "monotone": {"job": 1}}, 2, "has no order"),
        (
            {"estimator": lightgbm(monotone_constraints=[1, 0, 0, 0]), "monotone": {"income": -1}},
            2,
            "opposite",
        ),
    ],
)
def test_refusals(settings, classes, message):
    X, _, group = applicants(300)
    with pytest.raises(dr.DerandError, match=message):
        distilled(**settings).fit(X, np.arange(300) % classes, group)


def test_other_models_have_no_decision_function():
    X, y, _ = applicants(300)
    model = dr.Classifier().fit(X, y)
    assert not hasattr(model, "decision_function")
    with pytest.raises(dr.DerandError, match=r"dr\.Distill\(\)"):
        model.contributions(X)


@pytest.mark.parametrize("library", ["xgboost", "pipeline", "lightgbm", "scikit-learn"])
def test_early_stopping(library):
    X, y, group = applicants(800)
    held_out, labels, _ = applicants(400, seed=1)
    y, labels = (np.array(["no", "yes"])[each] for each in (y, labels))
    xgboost = XGBClassifier(n_estimators=500, early_stopping_rounds=3, n_jobs=1, enable_categorical=True)
    pairs = {"eval_set": [(held_out, labels)]}
    estimator, arguments, rounds = {
        "xgboost": (xgboost, pairs | {"verbose": False}, lambda fitted: fitted.best_iteration),
        "pipeline": (prepared(xgboost), pairs | {"verbose": False}, lambda fitted: fitted[-1].best_iteration),
        "lightgbm": (
            lightgbm(n_estimators=500),
            pairs | {"callbacks": [early_stopping(3, verbose=False)]},
            lambda fitted: fitted.best_iteration_,
        ),
        "scikit-learn": (
            HistGradientBoostingClassifier(max_iter=500, early_stopping=True, n_iter_no_change=3),
            {"X_val": held_out, "y_val": labels},
            lambda fitted: fitted.n_iter_,
        ),
    }[library]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = distilled(estimator).fit(X, y, group, **arguments)
    assert 1 < rounds(model.estimator_) < 100
    assert (model.predict(held_out) == labels).mean() > 0.6


def test_arguments_for_no_estimator_are_refused():
    X, y, group = applicants(300)
    with pytest.raises(dr.DerandError, match=r"sensitive_feature.*sensitive_features"):
        distilled().fit(X, y, sensitive_feature=group)


def test_a_margin_that_scikit_learn_reads_backwards_warns():
    X, y, group = applicants(400)
    words = np.where(y, "bad", "good")
    model = distilled(prepared(LogisticRegression()), positive="bad").fit(X, words, group)
    with pytest.warns(dr.DerandWarning, match="fit on y == 'bad'"):
        assert get_scorer("roc_auc")(model, X, words) < 0.3
    model.set_params(positive=None).fit(X, words == "bad", group)
    with warnings.catch_warnings(action="error", category=dr.DerandWarning):
        assert get_scorer("roc_auc")(model, X, words == "bad") > 0.7
