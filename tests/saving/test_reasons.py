"""Kept columns, scores and reasons, in the command, in Python and from the served model."""

import datetime
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import derand_torch as dr
from derand_torch.app.cli import main
from derand_torch.encoding.features import Category, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.export.mlflow_model import save_mlflow_model
from derand_torch.fitting.calibration import calibrate
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.saving.model import Model
from derand_torch.saving.reasons import ordinary_values
from derand_torch.solvers.rows import Rows
from derand_torch.tables import reader

ROWS = 6000
IDS = ["007", "1e5", "1.50", " padded ", "NA", "", "12345678901234567890", "=1+1", "@SUM(A1)", "-7", "东京"]
# In the order of the features: income, debt, noise, and the three regions.
TRUE_WEIGHTS = torch.tensor([2.0, -1.0, 0.0, 1.5, 0.0, -1.5])


@pytest.fixture(scope="module")
def loans():
    """The rows, their schema, and the true probability of each row's label."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(ROWS, 3)).round(3), columns=["income", "debt", "noise"])
    frame["region"] = random.choice(["east", "north", "west"], ROWS)
    features = [*(Scalar.fit(frame[name]) for name in frame.columns[:3]), Category.fit(frame["region"])]
    schema = Schema(Target("y", "binary", ["denied", "approved"], {"denied": 0, "approved": 1}), features)
    chance = (schema.encode(frame)[0] @ TRUE_WEIGHTS).sigmoid().numpy()
    return frame, schema, chance, torch.from_numpy(random.random(ROWS) < chance).long()


def linear(weight, bias=0.0):
    weight = torch.as_tensor(weight, dtype=torch.float32).reshape(-1, len(TRUE_WEIGHTS))
    layer = nn.Linear(*weight.T.shape)
    layer.load_state_dict({"weight": weight, "bias": torch.full((len(weight),), bias)})
    return layer


def model_of(loans, members, strategy=None, problem=None, target=None, y=None, weights=None):
    frame, schema, _, labels = loans
    schema = replace(schema, target=target or schema.target)
    x = schema.encode(frame)[0]
    y = labels if y is None else y
    post = dr.Derandomize(model=strategy or dr.Hashing())
    weights = weights or [1 / len(members)] * len(members)
    module = post.fit(members, weights, x, y, problem=problem or dr.Problem())["model"]
    calibrate(module, Rows([Inputs((x,))], Labels(y)))
    module.origin = {**module.origin, "ordinary": ordinary_values(module, schema, x)}
    return Model(module, schema)


@pytest.fixture(scope="module")
def saved(loans, tmp_path_factory):
    """Its members rank the rows rightly, but their margins are shifted and scaled, as costs leave them."""
    folder = tmp_path_factory.mktemp("loans") / "model"
    dr.save(model_of(loans, [linear(0.2 * TRUE_WEIGHTS, 0.3), linear(0.2 * TRUE_WEIGHTS, 0.1)]), folder)
    return folder


@pytest.fixture
def predict(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 20)
    return lambda *arguments: main(["predict", str(saved), *arguments])


@pytest.fixture
def applicants(loans):
    return loans[0][: len(IDS)].assign(**{"Loan ID": IDS})


def as_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_kept_columns_come_first_as_typed_and_never_as_formulas(predict, applicants, saved):
    applicants.to_csv("in.csv", index=False)
    for name in ("out.csv", "out.xlsx", "out.parquet", "out.json"):
        assert predict("in.csv", "--keep", "loan_id,income", "--out", name) == 0
    written = as_text("out.csv")
    assert list(written) == ["Loan ID", "income", "prediction"]
    assert written["Loan ID"].tolist() == [f"'{text}" if text[:1] in ("=", "@") else text for text in IDS]
    assert written["income"].tolist() == as_text("in.csv")["income"].tolist()
    assert written["prediction"].tolist() == dr.load(saved).predict(applicants).tolist()
    assert pd.read_parquet("out.parquet")["Loan ID"].tolist() == IDS
    assert pd.read_json("out.json", dtype=False)["Loan ID"].tolist() == IDS
    cells = openpyxl.load_workbook("out.xlsx").active["A"][1:]
    assert [cell.value or "" for cell in cells] == IDS
    assert "f" not in {cell.data_type for cell in cells}


def test_typed_files_keep_their_ids(predict, applicants):
    book = openpyxl.Workbook()
    book.active.append([*applicants.columns, "day"])
    book.active.append([*applicants.iloc[0, :4], 7, datetime.date(2024, 1, 5)])
    book.active["E2"].number_format = "00000"
    book.save("in.xlsx")
    assert predict("in.xlsx", "--keep", "Loan ID", "--keep", "day", "--out", "out.csv") == 0
    assert as_text("out.csv").iloc[0, :2].tolist() == ["00007", "2024-01-05"]

    own = {"id": pa.array([2**31 - 1, None], pa.int32()), "day": [datetime.date(2024, 1, 5), None]}
    pq.write_table(pa.table(applicants[:2].to_dict("list") | own), "in.parquet")
    for name in ("out.csv", "out.parquet", "out.json", "out.xlsx"):
        assert predict("in.parquet", "--keep", "id,day", "--out", name) == 0
    assert as_text("out.csv")[["id", "day"]].values.tolist() == [["2147483647", "2024-01-05"], ["", ""]]
    assert pq.read_table("out.parquet", columns=list(own)).equals(pa.table(own))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep", "Loan IX"], "Did you mean 'Loan ID'"),
        (["--keep", "score", "--score"], "two columns named 'score'"),
        (["--reasons", "-1"], "from 1 to 100"),
    ],
)
def test_what_cannot_be_written_is_refused(predict, applicants, capsys, flags, message):
    applicants.assign(score=1).to_csv("in.csv", index=False)
    assert predict("in.csv", *flags) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_the_command_python_and_mlflow_give_one_table(predict, applicants, saved):
    import mlflow.pyfunc

    rows = applicants[:5]
    expected = dr.load(saved).decide(rows, keep="Loan ID", score=True, reasons=2)
    assert list(expected) == ["Loan ID", "prediction", "score", "reason_1", "reason_2", "members_disagreed"]
    rows.to_csv("in.csv", index=False)
    assert predict("in.csv", "--keep", "Loan ID", "--score", "--reasons", "2", "--out", "out.parquet") == 0
    assert pd.read_parquet("out.parquet").to_dict() == expected.to_dict()

    save_mlflow_model(saved, "served", unread=["Loan ID"])
    served = mlflow.pyfunc.load_model("served")
    assert (
        served.predict(rows, {"keep": "Loan ID", "score": True, "reasons": 2}).to_dict() == expected.to_dict()
    )
    assert served.predict(rows).tolist() == expected["prediction"].tolist()
    with pytest.raises(mlflow.MlflowException, match="under the name 'id'"):
        served.predict(rows.assign(ref=1), {"keep": "ref"})


def test_the_score_is_the_chance_of_a_positive_and_keeps_the_margins_order(loans, saved):
    frame, _, chance, _ = loans
    score = dr.load(saved).predict_score(frame)
    assert np.abs(score - chance).mean() < 0.02
    assert (np.diff(score[chance.argsort()]) > -1e-6).all()
    assert len(set(score)) > 0.99 * ROWS


def test_the_score_counts_weights_and_a_margin_of_few_values(loans):
    frame, schema, _, y = loans
    model = model_of(loans, [linear([0, 0, 0, 1, 0, -1])])
    weight = 1 + 3.0 * y.double()
    calibrate(model.module, Rows([Inputs((schema.encode(frame)[0],))], Labels(y, weight=weight)))
    by_region = (
        pd.DataFrame({"all": weight, "positive": weight * y}).groupby(frame["region"]).transform("sum")
    )
    assert model.predict_score(frame) == pytest.approx(by_region["positive"] / by_region["all"], abs=0.001)


def test_a_model_saved_without_them_says_how_to_get_scores_and_reasons(adult_model, adult_frame):
    model = dr.load(adult_model)
    for flags in ({"score": True}, {"reasons": 1}):
        with pytest.raises(dr.DerandError, match="Train it again"):
            model.decide(adult_frame[:2], **flags)


def test_reasons_are_the_columns_that_pushed_towards_the_decision(saved):
    rows = pd.DataFrame(
        [(-3, 0, 3, "east"), (0, 3, -3, "north"), (0, 0, 0, "west"), (3, -2, 0, "west"), (-3, 2, 0, "west")],
        columns=["income", "debt", "noise", "region"],
    )
    table = dr.load(saved).decide(rows, reasons=5)
    assert table["prediction"].tolist() == ["denied", "denied", "denied", "approved", "denied"]
    assert table["reason_1"].tolist() == ["income", "debt", "region", "income", "income"]
    assert table.loc[3, "reason_2":"reason_5"].tolist() == ["debt", "", "", ""]  # the west pushed against it
    assert "noise" not in table.to_numpy()


@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.VarBin(), dr.Threshold()], ids=lambda each: each.name)
def test_reasons_come_from_the_member_that_decided(loans, strategy):
    frame = loans[0][:500]
    members = [linear([1, 0, 0, 0, 0, 0]), linear([0, 1, 0, 0, 0, 0])]
    table = model_of(loans, members, strategy, weights=[0.6, 0.4]).decide(frame, reasons=2, explain=True)
    votes = loans[1].encode(frame)[0][:, :2].numpy() > 0
    assert table["members_disagreed"].tolist() == (votes[:, 0] != votes[:, 1]).tolist()
    table = table[table["members_disagreed"]]
    assert table["reason_1"].tolist() == [["income", "debt"][max(0, member)] for member in table["member"]]
    assert set(table["reason_2"]) == {""}


@pytest.mark.parametrize("kind", ["multiclass", "regression", "heads"])
def test_other_kinds_of_model_have_reasons(loans, kind):
    frame = loans[0]
    by_debt = [0, 0.1, 0, 0, 0, 0]
    grade = torch.bucketize(torch.tensor(frame["debt"].to_numpy()), torch.tensor([-0.5, 0.5]))
    if kind == "multiclass":
        member = linear([[0, -0.2, 0, -0.1, -0.1, -0.1], [0] * 6, [0, 0.2, 0, -0.1, -0.1, -0.1]])
        model = model_of(loans, [member], target=Target("y", kind, ["low", "mid", "high"]), y=grade)
        likeliest = model.classes_[model.predict_proba(frame).argmax(1)]
        assert (likeliest == np.array(["low", "mid", "high"])[grade]).mean() > 0.97
    elif kind == "regression":
        problem = dr.Problem(objective=dr.squared_error())
        model = model_of(loans, [linear(by_debt, 0.5)], None, problem, Target("y", kind), grade / 2)
    else:
        problem = dr.Problem(objective=dr.error(head=0))
        model = model_of(loans, [linear([by_debt, [1, 0, 0, 0, 0, 0]])], problem=problem)
    table = model.decide(frame[:200], reasons=2)
    assert (set(table["reason_1"]), set(table["reason_2"])) == ({"debt"}, {""})
    if kind != "heads":
        with pytest.raises(dr.DerandError, match="no such label"):
            model.predict_score(frame)


def test_a_networks_scores_and_reasons_are_the_same_alone_and_in_any_batch(loans):
    torch.manual_seed(0)
    model = model_of(loans, [nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1)) for _ in range(2)])
    frame = loans[0]
    whole = model.decide(frame, score=True, reasons=3)
    for rows in (frame[:0], frame[::-7], *(frame[row : row + 1] for row in range(10))):
        assert model.decide(rows, score=True, reasons=3).to_dict() == whole.loc[rows.index].to_dict()


def test_scikit_learn_inspects_a_loaded_model(loans, saved):
    from sklearn.inspection import partial_dependence, permutation_importance
    from sklearn.metrics import get_scorer, roc_auc_score

    frame = loans[0][:400]
    y = np.array(["denied", "approved"])[loans[3][:400]]
    model = dr.load(saved)
    importance = permutation_importance(model, frame, y, n_repeats=2, random_state=0).importances_mean
    assert (importance.argmax(), importance.argmin()) == (0, 2)
    auc = roc_auc_score(y == "approved", model.predict_score(frame))
    assert get_scorer("roc_auc")(model, frame, y) == pytest.approx(auc)
    assert model.classes_.tolist() == ["approved", "denied"]
    denial = partial_dependence(model, frame, ["income"], grid_resolution=4)["average"][0]
    assert (np.diff(denial) < 0).all()


def test_rows_may_be_an_array_of_the_inputs_as_shap_passes_them(loans, saved):
    frame = loans[0][:20]
    model = dr.load(saved)
    assert model.predict_score(frame.to_numpy()).tolist() == model.predict_score(frame).tolist()
    with pytest.raises(dr.DerandError, match="in this order"):
        model.predict(frame.to_numpy()[:, :3])
