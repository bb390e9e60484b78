"""`derand export` over raw columns: what it writes, what it refuses, and that its check can fail."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from export import awkward, runtimes
from export.awkward import JOB
from lending import applicants, distilled, lightgbm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import derand_torch as dr
from derand_torch.export import formats, raw_columns
from derand_torch.export.checking import probe_rows
from derand_torch.export.raw_model import raw_model
from derand_torch.saving.save_load import as_model

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

SQL = ["--sql", "model.sql", "--dialect", "duckdb", "--table", "rows"]
ALL = ["--lightgbm", "model.txt", *SQL, "--onnx", "model.onnx", "--raw"]


@pytest.fixture
def export(derand):
    def run(*flags, model="lightgbm"):
        dr.save(awkward.fitted(model) if isinstance(model, str) else model, folder := f"saved {len(saved)}")
        saved.append(folder)
        return derand("export", folder, *flags)

    saved = []
    return run


def jobs(*cells, estimator=None, name="job", rows=300):
    """A model of one category, which accepts every other one of the cells."""
    place = np.arange(rows) % len(cells)
    X = pd.DataFrame({name: pd.Series(np.array(cells, object)[place], dtype=object)})
    return dr.Classifier(estimator, strategy=dr.Distill()).fit(X, place % 2)


def test_one_command_writes_every_format_and_states_each_contract(export, project):
    rows = awkward.strangers()[:200]
    rows.assign(job=rows[JOB]).to_parquet("rows.parquet")
    code, out, errors = export(*ALL, "--check", "rows.parquet")
    assert code == 0, errors
    tried = len(probe_rows(raw_model(as_model(awkward.fitted("lightgbm")), ""))) + 200
    for runtime in ("DuckDB", "ONNX Runtime"):
        assert f"In {runtime} it agrees with the model on all {tried:,} rows" in out
    assert "'job': pandas category. It has 10 levels. An unseen value is read as missing." in out
    assert "--   'job': category" in (project / "model.sql").read_text(encoding="utf-8")
    assert export(*ALL)[0] == 0  # its own files are replaced


@pytest.mark.parametrize("estimator", [None, lightgbm()])
def test_the_contract_shows_the_unit_of_a_number(estimator, tmp_path):
    X, y, group = applicants(400)
    rate = np.linspace(0.035, 0.2, 400)[X.debt.argsort().argsort()]
    model = distilled(estimator).fit(X.assign(debt=rate), y, group)
    assert "Training had 0.035 to 0.2." in str(dr.export_lightgbm(model, tmp_path / "model.txt"))


@pytest.mark.parametrize("name", ["model.txt", "model.sql", "model.onnx"])
def test_a_file_of_the_users_is_kept_and_nothing_is_written(name, export, project):
    (project / name).write_text("mine")
    code, _, errors = export(*ALL)
    assert code == 1 and f"{name} exists" in errors
    assert [(path.name, path.read_text()) for path in project.glob("model.*")] == [(name, "mine")]
    with pytest.raises(dr.DerandError, match="exists"):
        dr.export_lightgbm(awkward.fitted("lightgbm"), name)


@pytest.mark.parametrize(
    ("flags", "model", "message"),
    [
        (["--raw"], "lightgbm", "Add --onnx FILE"),
        (SQL[:2], "lightgbm", "duckdb"),
        ([*SQL, "--dialect", "postgresql"], "lightgbm", "postgres"),
        (SQL[:4], "lightgbm", "--table NAME"),
        (["--lightgbm", "model.sql", *SQL], "lightgbm", "one file"),
        (ALL, "logistic", "linear. Use --sql or --onnx --raw"),
    ],
)
def test_a_wrong_request_is_refused_with_the_right_one(flags, model, message, export, project):
    code, _, errors = export(*flags, model=model)
    assert code == 1 and message in errors
    assert not list(project.glob("model.*"))


def test_another_strategys_model_is_sent_to_distill(export):
    X, y, _ = awkward.applicants(200)
    model = dr.Classifier(LogisticRegression()).fit(X[["single"]], y)
    code, _, errors = export(*SQL, model=model)
    assert code == 1 and "--sql" in errors and "+strategy=distill" in errors


def test_what_a_format_cannot_tell_apart_is_refused_and_the_named_route_works(tmp_path):
    def one_hot(*steps):
        encoder = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore", sparse_output=False))
        return make_pipeline(make_column_transformer((encoder, ["job"])), awkward.trees())

    imputed = jobs("a", np.nan, "b", np.nan, estimator=one_hot(SimpleImputer(strategy="constant")))
    with pytest.raises(dr.DerandError, match=r"missing value in column 'job' from an unseen.*--sql"):
        dr.export_lightgbm(imputed, tmp_path / "file")
    assert "agrees" in dr.export_sql(imputed, tmp_path / "file", dialect="spark", table="rows")
    with pytest.raises(dr.DerandError, match="None from NaN in column 'job'"):
        dr.export_onnx(jobs("a", None, np.nan, None, estimator=one_hot()), tmp_path / "file", raw=True)
    empty = jobs("a", "", np.nan, "", estimator=one_hot())
    with pytest.raises(dr.DerandError, match=r"empty text in column 'job'.*--sql"):
        dr.export_onnx(empty, tmp_path / "file", raw=True)
    assert "agrees" in dr.export_sql(empty, tmp_path / "file", dialect="postgres", table="rows")


@pytest.mark.parametrize("flags", [ALL[:2], SQL, ALL[-3:]], ids=lambda flags: flags[0])
def test_the_check_finds_thresholds_that_are_off_by_one_bit(flags, export, project, monkeypatch):
    exact = raw_columns.last_at_most
    monkeypatch.setattr(raw_columns, "last_at_most", lambda *given: np.nextafter(exact(*given), -np.inf))
    code, _, errors = export(*flags, model="boosted")
    assert code == 1 and "differs from the model" in errors
    assert not list(project.glob("model.*"))


def test_the_check_names_a_row_whose_spelling_only_the_model_knows(tmp_path):
    model = jobs("cook", "pilot", "clerk")
    rows = pd.DataFrame({"job": ["PILOT", "cook", "pIlOt", "cOoK"]})
    dr.export_lightgbm(model, tmp_path / "model.txt", check=rows[:2])
    with pytest.raises(dr.DerandError, match=r"your rows.*row [23] .*spell"):
        dr.export_lightgbm(model, tmp_path / "model.txt", check=rows)


def test_without_its_runtime_a_file_is_written_and_called_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    model = awkward.fitted("lightgbm")
    assert "not checked" in dr.export_lightgbm(model, tmp_path / "model.txt")
    with pytest.raises(dr.DerandError, match="pip install lightgbm"):
        dr.export_lightgbm(model, tmp_path / "model.txt", check=awkward.strangers())


def test_a_key_is_no_input_and_a_constant_model_is_exported_too(tmp_path):
    X = pd.DataFrame({"job": ["cook"] * 50, "income": 1.0})
    model = as_model(dr.Classifier(strategy=dr.Distill()).fit(X, np.arange(50) % 5 == 0))
    model.schema.key = "id"
    assert "agrees" in dr.export_lightgbm(model, tmp_path / "file")
    assert "agrees" in dr.export_onnx(model, tmp_path / "file", raw=True)
    dr.export_sql(model, tmp_path / "file", dialect="duckdb", table=runtimes.TABLE)
    assert not runtimes.duckdb(tmp_path / "file", X)[0].any()


def test_many_categories_that_are_numbers(tmp_path):
    X = pd.DataFrame({"code": pd.Categorical(np.arange(4500) % 150)})
    y = (X["code"].cat.codes % 7 < 3).to_numpy(int)
    model = dr.Classifier(strategy=dr.Distill()).fit(X, y)
    dr.export_sql(model, tmp_path / "model.sql", dialect="duckdb", table=runtimes.TABLE)
    dr.export_lightgbm(model, tmp_path / "model.txt")
    for type in (int, float):
        assert np.array_equal(runtimes.duckdb(tmp_path / "model.sql", X.astype(type))[0], y)
    assert np.array_equal(runtimes.lightgbm(tmp_path / "model.txt", X)[0], y)


def test_a_query_reads_a_schemas_table_gives_way_to_an_input_and_fails_on_a_bad_number(tmp_path):
    X = pd.DataFrame({"score": np.linspace(300, 850, 200)})
    model = dr.Classifier(LogisticRegression(), strategy=dr.Distill()).fit(X, X["score"] > 600)
    dr.export_sql(model, tmp_path / "model.sql", dialect="duckdb", table='loans."new.rows"')
    query = (tmp_path / "model.sql").read_text()
    with duckdb.connect() as connection:
        connection.execute("""CREATE SCHEMA loans; CREATE TABLE loans."new.rows" AS SELECT '700' AS score""")
        result = connection.sql(query).df()
        assert list(result) == ["score", "prediction", "model_score"] and result["prediction"].item() is True
        connection.execute("""INSERT INTO loans."new.rows" VALUES ('high')""")
        with pytest.raises(duckdb.ConversionException):
            connection.sql(query).fetchall()


@pytest.mark.parametrize("cells", [("no", "yes"), ("F", "T"), ("9:00", "21:30", "06:00:30")])
def test_a_query_knows_the_levels_that_an_engine_retypes_as_it_loads_a_csv_file(cells, tmp_path):
    model = jobs(*cells)
    (rows := pd.DataFrame({"job": cells})).to_csv(tmp_path / "rows.csv", index=False)
    dr.export_sql(model, tmp_path / "model.sql", dialect="duckdb", table="rows")
    with duckdb.connect() as connection:
        connection.read_csv(tmp_path / "rows.csv", header=True).create("rows")
        decided = connection.sql((tmp_path / "model.sql").read_text(encoding="utf-8")).df()
    assert decided["prediction"].tolist() == model.predict(rows).tolist() == [0, 1, 0][: len(cells)]


def test_words_for_missing_mean_the_same_in_typed_columns_in_text_and_in_a_query(derand):
    random = np.random.default_rng(0)
    kinds = random.integers(3, size=(4, 900))
    typed = pd.DataFrame(
        {
            "rate": np.float32([1.1, -999.9, 2.2])[kinds[0]],
            "start": np.array(["2020-01-01", "9999-12-31", "2022-01-01"], "M8[us]")[kinds[1]],
            "seen": pd.to_datetime(["2020-01-01", "1900-01-01", "2022-01-01"], utc=True)[kinds[2]],
            "sex": kinds[3],
            "hired": (kinds[:3] == 1).any(0),
        }
    )
    typed.to_parquet("rows.parquet")
    settings = ["dataset.path=rows.parquet", "dataset.target=hired", "dataset.groups=[sex]", "model=boosted"]
    settings += ["dataset.missing=[-999.9,9999-12-31,01.01.1900]", "task.slack=0.5", "+strategy=distill"]
    assert derand("train", "dataset=table", *settings, "out=run")[0] == 0
    model = dr.load("run/models/distill")
    assert [feature.flagged for feature in model.schema.features] == [True] * 3
    text = typed.astype(str).assign(seen=typed.seen.dt.strftime("%d.%m.%Y"))
    for rows in (typed, typed.astype({"rate": float}), text):
        assert (model.predict(rows) == typed.hired).all()
    dr.export_sql(model, "model.sql", dialect="duckdb", table=runtimes.TABLE)
    assert (runtimes.duckdb("model.sql", typed)[0] == typed.hired).all()
