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
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

import derand_torch as dr
from derand_torch.conversion import boosters
from derand_torch.conversion.convert import convert
from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.conversion.user_estimator import OwnModel
from derand_torch.encoding.features import Ranks
from derand_torch.encoding.frames import as_frame
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.tables.reader import read_table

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
    rows = np.column_stack([np.arange(-2.0, 24, 0.25), np.ones(104)])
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


@pytest.mark.parametrize("make", [histogram, lightgbm, xgboost])
def test_nanoseconds_since_1970(loans, make):
    frame, y, *_ = loans
    times = pd.DataFrame(
        {"time": 17 * 10**17 + frame.income.fillna(0).rank().astype(np.int64) * (10**13 + 7)}
    )
    assert_equal_on(times + 10**12, make().fit(times, y), times)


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


def assert_equal_on(rows, estimator, frame):
    probabilities, _ = converted(estimator, frame)
    np.testing.assert_allclose(probabilities(rows), estimator.predict_proba(rows), atol=1e-4)


def of_regions(*steps):
    return make_pipeline(make_column_transformer((make_pipeline(*steps), ["region"])), LogisticRegression())


@pytest.mark.parametrize(
    "model",
    [
        lightgbm(),
        histogram(categorical_features=["region"]),
        of_regions(OneHotEncoder(handle_unknown="ignore")),
    ],
)
def test_another_spelling_of_a_category_is_unseen_as_it_is_to_the_estimator(loans, model):
    frame = loans[0][["region", "debt"]]
    rows = pd.DataFrame({"region": pd.Categorical(["NA", "na", "Eu", "eu ", "null", "1.0", "001", None])})
    assert_equal_on(rows.assign(debt=0.0), model.fit(frame, loans[1]), frame)


def test_a_file_has_words_for_missing_and_loses_the_spaces_of_a_level(loans, tmp_path):
    frame = loans[0][["region"]].assign(region=loans[0].region.cat.rename_categories({"eu": " eu"}))
    model = of_regions(OneHotEncoder(handle_unknown="ignore")).fit(frame, loans[1])
    (path := tmp_path / "rows.csv").write_text("n,region\n1, eu\n2,NA\n3,null\n4,\n5,Eu\n")
    meant = pd.DataFrame({"region": [" eu", "NA", np.nan, np.nan, "Eu"]})
    found = converted(model, frame)[0](read_table(path))
    np.testing.assert_allclose(found, model.predict_proba(meant), atol=1e-4)


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize(
    "model",
    [
        of_regions(
            SimpleImputer(strategy="constant", fill_value="eu"), OneHotEncoder(handle_unknown="ignore")
        ),
        of_regions(OneHotEncoder(handle_unknown="ignore")),
        of_regions(
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=9, encoded_missing_value=-3)
        ),
        histogram(categorical_features=["region"]),
    ],
)
def test_none_and_nan_differ_where_the_estimator_tells_them_apart(loans, model, gap):
    cells = [gap if pd.isna(cell) else cell for cell in loans[0].region]
    frame = pd.DataFrame({"region": cells}, dtype=object)
    rows = pd.DataFrame({"region": [None, np.nan, "eu", "Asia"]}, dtype=object)
    assert_equal_on(rows, model.fit(frame, loans[1]), frame)


@pytest.mark.parametrize("names", [["Bern", "Genève", "Zürich"], ["Bogotá", "Cali", "Medellín"]])
def test_xgboosts_categories_may_have_accents(loans, names):
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(loans[2], names), "debt": loans[0].debt})
    assert_equal_on(frame, xgboost().fit(frame, loans[1]), frame[:50])


@pytest.mark.parametrize("name", ["Asia", "eu ", "zone"])
def test_a_category_that_xgboost_has_not_seen_is_refused(loans, name):
    frame = loans[0][["region"]]
    probabilities, _ = converted(xgboost().fit(frame, loans[1]), frame)
    with pytest.raises(dr.DerandError, match=f"'region' has '{name}' in row 1 .* not fitted on"):
        probabilities(pd.DataFrame({"region": ["EU", name]}))


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), RobustScaler()])
@pytest.mark.parametrize("make", [histogram, xgboost])
def test_a_scaler_of_float32_rounds_as_it_does_itself(loans, scaler, make):
    X = loans[0][NUMBERS].to_numpy(np.float32)
    assert_equal_on(X, make_pipeline(SimpleImputer(), scaler, make()).fit(X, loans[1]), X[:50])


def test_rounding_a_row_to_float32_matters_only_as_it_does_to_the_estimator():
    random = np.random.default_rng(0)
    X = random.normal(5, 1.3, (3000, 2)).round(2)
    y = X.sum(1) + random.normal(size=3000) > 10
    trees = histogram().fit(X[:1000], y[:1000])
    model = dr.Classifier(FrozenEstimator(trees)).fit(X[1000:1300], y[1000:1300])
    single = X.astype(np.float32)
    for rows in (X, single):
        np.testing.assert_allclose(model.predict_score(rows), trees.predict_proba(rows)[:, 1], atol=1e-4)
    np.testing.assert_array_equal(model.predict(single), model.predict(single.astype(np.float64)))


def test_a_column_that_a_frozen_pipeline_drops_may_be_absent(loans):
    frame = loans[0][["owner", "debt", "seconds"]]
    steps = make_column_transformer((StandardScaler(), ["debt", "seconds"]))
    model = make_pipeline(steps, LogisticRegression()).fit(frame, loans[1])
    assert_equal_on(frame[["seconds", "debt"]], model, frame[["seconds", "debt"]])


def test_frozen_trees_get_their_columns_by_name(loans):
    frame = loans[0][NUMBERS]
    trees = lightgbm().fit(frame, loans[1])
    model = dr.Classifier(FrozenEstimator(trees)).fit(frame.iloc[:, ::-1], loans[1])
    found = model.predict_score(frame.iloc[:, ::-1])
    np.testing.assert_allclose(found, trees.predict_proba(frame)[:, 1], atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "estimator", [LogisticRegressionCV(Cs=2, cv=2), of_regions(OneHotEncoder()), of_regions(OrdinalEncoder())]
)
def test_an_estimator_is_fitted_in_folds_though_a_category_occurs_once(loans, estimator, tmp_path):
    frame = pd.DataFrame({"region": ["rare", *np.resize(["a", "b"], 299)]})
    model = dr.Classifier(estimator).fit(frame, loans[1][:300])
    dr.save(model, tmp_path / "model")
    np.testing.assert_array_equal(dr.load(tmp_path / "model").predict(frame), model.predict(frame))


@pytest.mark.parametrize(
    ("change", "which"),
    [
        (lambda test: test._replace(missing_goes_left=not test.missing_goes_left), "missing values"),
        (lambda test: test._replace(threshold=np.nextafter(test.threshold, 0)), "numbers at its thresholds"),
    ],
)
def test_a_misreading_that_no_training_row_shows_is_caught(loans, monkeypatch, change, which):
    frame = loans[0][["income"]].fillna(0.5)
    model = lightgbm().fit(frame, loans[1])
    read = boosters._lightgbm_test
    monkeypatch.setattr(boosters, "_lightgbm_test", lambda node: change(read(node)))
    with pytest.raises(Unconvertible, match=f"differ from its own by .*, on {which}"):
        converted(model, frame)


@pytest.mark.parametrize(
    ("library", "make", "limit"),
    [("lightgbm", lightgbm, "5.0"), ("xgboost", xgboost, "3.5"), ("sklearn", histogram, "1.10")],
)
def test_a_version_that_was_not_tested_is_refused_by_name(loans, monkeypatch, library, make, limit):
    frame = loans[0][NUMBERS]
    model = make().fit(frame, loans[1])
    monkeypatch.setattr(f"{library}.__version__", f"{limit}.0rc1")
    with pytest.raises(Unconvertible, match=f"{library} {limit}.0rc1, and only versions before {limit} "):
        converted(model, frame)


@pytest.mark.parametrize("form", [list, tuple, np.array, pd.Series])
def test_a_pipeline_on_texts_is_refused_by_name(form):
    texts = form(["paid on time", "paid late", "never paid", "always on time"])
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, [1, 0, 0, 1])
    with pytest.raises(Unconvertible, match="one text or object a row"):
        convert(OwnModel(model, [0, 1]), texts, BLANK)


def test_other_boosted_trees_are_refused_by_name(loans):
    frame = loans[0][["debt"]]
    with pytest.raises(Unconvertible, match="AdaBoostClassifier is not among the models that are converted"):
        converted(AdaBoostClassifier(n_estimators=2).fit(frame, loans[1]), frame)
