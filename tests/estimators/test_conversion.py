"""Each converted model against its own library, on rows that the conversion did not see."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier, early_stopping
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from derand_torch.conversion.convert import convert
from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.conversion.user_estimator import OwnModel
from derand_torch.encoding.features import Ranks
from derand_torch.encoding.frames import as_frame
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target

XGBClassifier = pytest.importorskip("xgboost").XGBClassifier
BLANK = Schema(Target("y", "binary"), [])
NUMBERS = ["income", "debt", "seconds"]


def histogram(**settings):
    return HistGradientBoostingClassifier(max_iter=8, **settings)


def classic(**settings):
    return GradientBoostingClassifier(n_estimators=8, random_state=0, **settings)


def lightgbm(**settings):
    small = {"n_estimators": 8, "min_data_per_group": 10, "n_jobs": 1, "verbose": -1}
    return LGBMClassifier(**small | settings)


def xgboost(**settings):
    return XGBClassifier(**{"n_estimators": 8, "n_jobs": 1, "enable_categorical": True} | settings)


def converted(estimator, X):
    """Its probabilities as a function of raw rows, and its features."""
    result = convert(OwnModel(estimator, list(estimator.classes_)), X, BLANK)
    schema = Schema.from_json(Schema(BLANK.target, result.features).to_json())

    def probabilities(rows):
        x, _ = schema.feature_matrix(as_frame(rows, schema.inputs))
        return result.kernel(torch.from_numpy(x)).numpy()

    return probabilities, result.features


def hard_rows(frame, features, missing=True, unseen=True):
    """Numbers on and next to every edge and training value, in both float widths; and other oddities."""
    random = np.random.default_rng(1)
    rows = frame.sample(6000, replace=True, random_state=0).reset_index(drop=True)
    for name, feature in zip(frame, features, strict=True):
        if isinstance(feature, Ranks) and feature.type == "number" and frame[name].dtype == float:
            on = np.concatenate([feature.edges, frame[name].dropna()[:100], [0, -1e30, 1e30]])
            on = on[np.abs(on) <= 1e30]
            near = [on, on.astype(np.float32)]
            near += [np.nextafter(each, each.dtype.type(end)) for each in near for end in (-np.inf, np.inf)]
            rows[name] = random.choice(np.concatenate(near), len(rows))
        if missing and rows[name].dtype != bool:
            rows.loc[random.random(len(rows)) < 0.1, name] = np.nan
        if unseen and isinstance(rows[name].dtype, pd.CategoricalDtype):
            rows[name] = rows[name].cat.add_categories("Asia").mask(random.random(len(rows)) < 0.1, "Asia")
    return rows


def assert_alike(estimator, frame, form=lambda rows: rows, **oddities):
    probabilities, features = converted(estimator, form(frame.iloc[:40]))
    rows = form(hard_rows(frame, features, **oddities))
    assert np.abs(probabilities(rows) - estimator.predict_proba(rows)).max() < 1e-4
    assert estimator.predict_proba(rows)[:, -1].std() > 0.01


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("make", [histogram, lightgbm, xgboost])
def test_trees_with_missing_values_and_categories(loans, make, classes):
    frame, y = loans[0], loans[classes - 1]
    assert_alike(make().fit(frame, y), frame, unseen=make is not xgboost)  # which refuses unseen ones


@pytest.mark.parametrize(
    ("settings", "classes"), [({}, 2), ({}, 3), ({"loss": "exponential"}, 2), ({"init": "zero"}, 3)]
)
def test_classic_trees(loans, settings, classes):
    frame = loans[0][NUMBERS].fillna(0)
    assert_alike(classic(**settings).fit(frame, loans[classes - 1]), frame, missing=False)


@pytest.mark.parametrize(
    "model",
    [
        lightgbm(zero_as_missing=True),
        lightgbm(use_missing=False),
        lightgbm(sigmoid=0.5),
        lightgbm(boosting_type="dart"),
        lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1),
        lightgbm(objective="multiclass", num_class=2),
        xgboost(missing=0.0),
        xgboost(missing=0.1),
        xgboost(booster="dart", rate_drop=0.5),
        xgboost(num_parallel_tree=2, base_score=0.2),
        xgboost(max_cat_to_onehot=20),
    ],
)
def test_the_settings_that_change_how_trees_are_read(loans, model):
    frame, y, *_ = loans
    assert_alike(model.fit(frame, y), frame, unseen=False)


def test_only_the_trees_up_to_the_best_iteration_count(loans):
    frame, _, y, _ = loans
    held_out = [(frame[900:], y[900:])]
    light = lightgbm(n_estimators=60, learning_rate=0.7)
    light.fit(frame[:900], y[:900], eval_set=held_out, callbacks=[early_stopping(3, verbose=False)])
    extreme = xgboost(n_estimators=60, learning_rate=0.7, early_stopping_rounds=3)
    extreme.fit(frame[:900], y[:900], eval_set=held_out, verbose=False)
    assert extreme.best_iteration + 1 < extreme.get_booster().num_boosted_rounds()
    for model in (light, extreme):
        assert_alike(model, frame, unseen=False)


@pytest.mark.parametrize("make", [histogram, lightgbm, xgboost])
def test_categories_are_known_by_value_in_any_order(loans, make):
    frame, y, *_ = loans
    ordered = frame.assign(region=frame.region.cat.as_ordered())
    reordered = ordered.assign(
        region=ordered.region.cat.reorder_categories(frame.region.cat.categories[::-1])
    )
    assert_alike(make().fit(ordered, y), reordered, unseen=False)


def test_categories_that_are_numbers_in_an_array(loans):
    frame, y, *_ = loans
    frame = frame[["region", "income"]].assign(region=frame.region.cat.codes.replace(-1, np.nan) * 3.0)
    rows = np.column_stack([np.arange(-1.0, 25), np.ones(26)])
    rows[0, 0] = np.nan
    for model in (
        histogram(categorical_features=[0]).fit(frame.to_numpy(), y),
        lightgbm().fit(frame.to_numpy(), y, categorical_feature=[0]),
        xgboost(feature_types=["c", "q"]).fit(frame.to_numpy(), y),
    ):
        probabilities, _ = converted(model, frame.to_numpy()[:5])
        assert np.abs(probabilities(rows) - model.predict_proba(rows)).max() < 1e-4


@pytest.mark.parametrize("make", [lightgbm, xgboost])
def test_sparse_and_integer_arrays(loans, make):
    frame, y, *_ = loans
    numbers = frame[NUMBERS]
    for form in (
        lambda rows: sparse.csr_matrix(rows.round(40)),
        lambda rows: rows.fillna(0).clip(-1e15, 1e15).to_numpy(np.int64),
    ):
        assert_alike(make().fit(form(numbers), y), numbers, form)


def test_infinite_values(loans):
    frame, y, *_ = loans
    frame = frame.assign(debt=frame.income / frame.debt)
    for model in (histogram(), lightgbm()):
        probabilities, _ = converted(model.fit(frame, y), frame)
        assert np.abs(probabilities(frame) - model.predict_proba(frame)).max() < 1e-4


def prepared(scaler, encoder, last, **settings):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), scaler)
    columns = make_column_transformer((encoder, ["region"]), (numbers, NUMBERS), **settings)
    return make_pipeline(columns, last)


@pytest.mark.parametrize(
    "model",
    [
        prepared(StandardScaler(), OneHotEncoder(handle_unknown="ignore"), classic()),
        prepared(MinMaxScaler(), OneHotEncoder(handle_unknown="ignore"), xgboost(), sparse_threshold=1),
        prepared(RobustScaler(), OneHotEncoder(handle_unknown="ignore"), lightgbm(), remainder="passthrough"),
        prepared(
            MaxAbsScaler(),
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan),
            histogram(categorical_features=[0]),
        ),
    ],
)
def test_trees_after_the_usual_steps(loans, model):
    frame, y, *_ = loans
    assert_alike(model.fit(frame, y), frame)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("last", [LogisticRegression(), LinearDiscriminantAnalysis()])
def test_linear_models_after_the_usual_steps(loans, last, classes):
    frame, y = loans[0], loans[classes - 1]
    fill = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore", drop="first")
    )
    frame = frame.astype({"region": object})
    model = prepared(StandardScaler(), fill, make_pipeline(SelectKBest(k=8), last)).fit(frame, y)
    probabilities, _ = converted(model, frame.dropna()[:30].iloc[:, ::-1])
    rows = frame.assign(region=frame.region.mask(frame.debt > 1, "Asia"), debt=frame.debt.shift())
    assert np.abs(probabilities(rows) - model.predict_proba(rows)).max() < 1e-4


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_pipeline(PCA(), LogisticRegression()), r"its step PCA\(\)"),
        (
            make_pipeline(StandardScaler(), OneHotEncoder(), LogisticRegression()),
            "scaled as categories",
        ),
        (SGDClassifier(loss="modified_huber", random_state=0), "probabilities differ from its own"),
        (lightgbm(linear_tree=True), "leaves hold linear models"),
        (lightgbm(objective="multiclassova", num_class=2), "objective is multiclassova"),
        (xgboost(booster="gblinear", enable_categorical=False), "not made of trees"),
        (classic(init=LogisticRegression()), "another estimator's scores"),
    ],
)
def test_what_cannot_be_converted_says_why(loans, model, reason):
    frame = loans[0][["income", "debt"]].fillna(0).round(1)
    with pytest.raises(Unconvertible, match=reason):
        converted(model.fit(frame, loans[1]), frame)
