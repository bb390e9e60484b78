"""Each export in its real runtime. `scripts/engines` adds Spark, PostgreSQL and tables of your own."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from export import awkward, runtimes
from export.awkward import DATE, INCOME, JOB
from lightgbm import Booster

import derand_torch as dr
from derand_torch.export.checking import probe_rows
from derand_torch.export.raw_model import raw_model
from derand_torch.saving.save_load import as_model

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

TABLES = sorted(Path(folder).glob("*.parquet")) if (folder := os.environ.get("DERAND_TEST_TABLES")) else []


def with_strings(frame):
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "datetime"]), "string"))


@pytest.fixture
def compare(engines, tmp_path):
    """Exports a model in every format, and compares on the rows given and on those at its thresholds."""

    def run(model, rows, is_linear=False, on_thresholds=True):
        model = as_model(model)
        frames = [rows[model.schema.inputs]]
        if on_thresholds:
            frames.append(with_strings(probe_rows(raw_model(model, ""), zero=1e-30)))
        positive = model.schema.classes[1]

        def expect(name, answers, method):
            for frame in frames:
                decisions, numbers = answers(tmp_path / name, frame)
                accepted = model.predict(frame) == positive
                assert np.array_equal(decisions == (positive if name in engines else 1), accepted), name
                np.testing.assert_allclose(numbers, method(frame), rtol=0, atol=1e-8, err_msg=name)
            print(f"{name}: 0 of {sum(map(len, frames)):,} decisions differ")

        assert 0 < (model.predict(frames[0]) == positive).mean() < 1
        if not is_linear:
            dr.export_lightgbm(model, tmp_path / "lightgbm")
            expect("lightgbm", runtimes.lightgbm, model.decision_function)
        dr.export_onnx(model, tmp_path / "onnx", raw=True)
        expect("onnx", runtimes.onnx, model.predict_score)
        for dialect, engine in engines.items():
            dr.export_sql(model, tmp_path / dialect, dialect=dialect, table=runtimes.TABLE)
            expect(dialect, engine, model.predict_score)

    return run


@pytest.mark.parametrize("kind", ["boosted", "lightgbm", "logistic"])
def test_a_classifier(kind, compare):
    rows = awkward.strangers()
    compare(awkward.fitted(kind), rows.assign(job=rows[JOB]), is_linear=kind == "logistic")


@pytest.mark.parametrize("kind", ["boosted", "linear"])
def test_a_run_on_a_file_with_yes_and_no_and_a_number_for_missing(kind, derand, compare):
    def with_placeholder(rows):
        rows = rows.replace({JOB: {"a\nb": "a b"}})
        rows.loc[::9, INCOME] = -999
        return rows

    X, y, group = awkward.applicants()
    with_placeholder(X).assign(label=y == y[0], group=group).to_csv("rows.csv", index=False)
    table = ["dataset=table", "dataset.path=rows.csv", "dataset.target=label", "dataset.groups=[group]"]
    task = ["dataset.missing=[-999]", "task=equalized_odds", "task.slack=0.1", "+strategy=distill"]
    code, _, errors = derand("train", *table, *task, f"model={kind}", "out=run")
    assert code == 0, errors
    compare(dr.load("run/models/distill"), with_placeholder(awkward.strangers()), is_linear=kind == "linear")


def test_a_retrain_that_encodes_its_columns_in_a_second_way(compare):
    previous = awkward.fitted("lightgbm")
    X, y, group = awkward.applicants(600)
    X = X.assign(job=X[JOB])[previous.feature_names_in_]
    model = awkward.distilled().set_params(previous=previous, max_flips=0.05).fit(X, y, group)
    assert len(as_model(model).schema.features) > X.shape[1]
    rows = awkward.strangers()
    compare(model, rows.assign(job=rows[JOB]))


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_a_table_with_the_awkward_columns_added(path, compare):
    X = pd.read_parquet(path)
    y, group = X.pop("label"), X.pop("group")
    added, log_odds = awkward.columns(len(X))
    # They are sorted into the labels' order in half of the rows, so that the trees have a use for them.
    is_sorted = np.arange(len(X)) % 2 == 0
    places = np.arange(len(X))
    places[places[is_sorted][y[is_sorted].argsort()]] = places[is_sorted][log_odds[is_sorted].argsort()]
    X = with_strings(X).join(added[[INCOME, JOB, DATE]].iloc[places].set_axis(X.index))
    fit = X.sample(min(2 * len(X) // 3, 8000), random_state=0).index
    objective = dr.cost(fn=0.5 / y.mean(), fp=0.5 / (1 - y.mean()))
    model = dr.Classifier(None, dr.equalized_odds(0.02), objective=objective, strategy=dr.Distill())
    model.fit(awkward.spoiled(X.loc[fit], unseen=0), y[fit], group[fit])
    assert {INCOME, JOB, DATE} <= set(X.columns[raw_model(as_model(model), "").used])
    compare(model, awkward.spoiled(X), on_thresholds=False)


def test_shap_adds_up_to_the_margin_and_matches_our_contributions(tmp_path):
    import shap

    model = awkward.fitted("boosted")
    dr.export_lightgbm(model, tmp_path / "model.txt")
    rows = awkward.strangers()[:100]
    explainer = shap.TreeExplainer(Booster(model_file=tmp_path / "model.txt"))
    values = explainer.shap_values(runtimes.for_lightgbm(rows))
    np.testing.assert_allclose(values.sum(1) + explainer.expected_value, model.decision_function(rows))
    assert np.corrcoef(values.ravel(), model.contributions(rows)[list(rows)].to_numpy().ravel())[0, 1] > 0.99
