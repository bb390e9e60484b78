import io
import os
import sys
import warnings

import pandas as pd
import pytest
import torch

import derand_torch as dr
from derand_torch.app.cli import main
from derand_torch.atomic import staged
from derand_torch.kernels.inputs import Inputs
from derand_torch.tables import reader
from derand_torch.tables.writing import spreadsheet_safe


@pytest.fixture
def rows(adult_frame, tmp_path):
    adult_frame[:300].to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def derand(*arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        return main([str(each) for each in arguments])


def test_predict_prints_one_label_a_row(adult_model, adult_frame, rows, capsys):
    assert derand("predict", adult_model, rows) == 0
    assert capsys.readouterr().out.split() == ["prediction", *dr.load(adult_model).predict(adult_frame[:300])]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.csv", pd.read_csv),
        ("a.csv.gz", pd.read_csv),
        ("a.tsv", pd.read_table),
        ("a.json", pd.read_json),
        ("a.jsonl.gz", lambda path: pd.read_json(path, lines=True)),
        ("a.parquet", pd.read_parquet),
        ("a.xlsx", pd.read_excel),
    ],
)
def test_chunks_make_one_table_and_one_warning(
    adult_model, adult_frame, tmp_path, capsys, monkeypatch, name, read
):
    monkeypatch.setattr(reader, "CHUNK_CELLS", 1500)
    frame = adult_frame[:300].assign(workclass="Astronaut")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert derand("predict", adult_model, tmp_path / "rows.csv", "--explain", "--out", tmp_path / name) == 0
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Warning"), "300 in 'workclass'" in printed.err) == ("", 1, True)
    with pytest.warns(dr.DerandWarning):
        expected = dr.load(adult_model).explain(frame)
    pd.testing.assert_frame_equal(read(tmp_path / name), expected, check_dtype=False)


@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.VarBin()], ids=["hashing", "varbin"])
@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_explanations_name_a_member_that_gives_the_decision(build, x, strategy, kind):
    model = build(strategy, kind)
    votes, why = model.members(model.members.project(Inputs((x,)))), model.explain(x)
    assert torch.equal(votes[torch.arange(len(x)), why.member], why.decision)
    agreeing = votes == (1 if kind == "binary" else why.decision[:, None])
    torch.testing.assert_close(why.probability.float(), agreeing.float() @ torch.tensor([0.2, 0.35, 0.45]))


def test_heads_get_a_column_each(build, x, tmp_path, capsys):
    dr.save(build(dr.VarBin(), "heads"), tmp_path / "model")
    pd.DataFrame(x.double().numpy(), columns=list("abcde")).to_csv(tmp_path / "rows.csv", index=False)
    assert derand("predict", tmp_path / "model", tmp_path / "rows.csv") == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table) == ["prediction", "prediction_0", "prediction_1"]
    assert (table.to_numpy() == build(dr.VarBin(), "heads")(x)[:, [0, 0, 1]].numpy()).all()


def test_a_bad_row_leaves_the_earlier_output(adult_model, adult_frame, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CELLS", 1500)
    adult_frame[:300].assign(age=[30] * 299 + ["old"]).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "out.csv").write_text("earlier")
    assert derand("predict", adult_model, tmp_path / "rows.csv", "--out", tmp_path / "out.csv") == 1
    assert "'old' in row 299" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["a.xls", "a.ODS", "a.csv.zip", "a.parquet.gz"])
def test_a_format_that_cannot_be_written_is_refused(adult_model, rows, tmp_path, capsys, name):
    assert derand("predict", adult_model, rows, "--out", tmp_path / name) == 1
    assert ".xlsx" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [rows]


def test_a_read_only_file_is_refused_and_a_private_one_stays_private(adult_model, rows, tmp_path, capsys):
    (out := tmp_path / "out.csv").write_text("mine")
    out.chmod(0o444)
    assert derand("predict", adult_model, rows, "--out", out) == 1
    assert derand("export", adult_model, "--torch", out) == 1
    assert capsys.readouterr().err.count("read-only. Make it writable") == 2
    assert out.read_text() == "mine"
    out.chmod(0o600)
    mode = out.stat().st_mode
    assert derand("predict", adult_model, rows, "--out", out) == 0
    assert (len(pd.read_csv(out)), out.stat().st_mode) == (300, mode)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev")
@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_redirected_output_is_appended_to(adult_model, rows, tmp_path, name):
    (log := tmp_path / "log").write_text("earlier\n")
    stdout = os.dup(1)
    with log.open("a") as appending:
        os.dup2(appending.fileno(), 1)
        try:
            codes = [derand("predict", adult_model, rows, "--out", name)]
            codes += [derand("export", adult_model, "--torch", name)]
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
    lines = log.read_text().splitlines()
    assert (codes, lines[:2], len(lines)) == ([0, 1], ["earlier", "prediction"], 302)


def test_what_a_killed_command_left_is_cleared_and_nothing_else(adult_model, rows, tmp_path):
    left = [".partial-0a1b2c3d/new/out.csv", ".partial-0a1b2c3d.lock", ".partial-k_9x7qwe/new/other.csv"]
    mine = [".partial-notes/new/a.txt", ".partial-download/a.txt"]
    for name in left + mine:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with staged(tmp_path / "slow.csv") as being_written:
        being_written.write_text("still here")
        assert derand("predict", adult_model, rows, "--out", tmp_path / "out.csv") == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        *("rows.csv", "out.csv", "slow.csv", ".partial-notes", ".partial-download")
    }


def test_inputs_are_never_overwritten(adult_model, rows, capsys):
    for out in (rows, adult_model / "model.json"):
        assert derand("predict", adult_model, rows, "--out", out) == 1
        assert derand("export", adult_model, "--check", rows, "--torch", out) == 1
        assert capsys.readouterr().err.count("overwrite an input") == 2


def test_export_checks_on_the_users_rows(adult_model, adult_frame, rows, tmp_path, capsys):
    assert derand("export", adult_model) == 1
    assert derand("export", adult_model, "--torch", tmp_path / "model.pt2", "--check", rows) == 0
    assert "4,396 rows" in capsys.readouterr().out
    model = dr.load(adult_model)
    x, _ = model.encode(adult_frame[:300])
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def test_formulas_stay_text_and_numbers_stay_numbers():
    formulas, harmless = (
        ["=1+1", "+A1", "-1+2", "@SUM(1)", "\t1", " =1"],
        ["<=50K", "-1", "+2.5", "-", "a=b", "-1e-3"],
    )
    frame = pd.DataFrame({"=a": formulas, "b": pd.Categorical(formulas), "c": harmless, "d": -1.5})
    quoted = [f"'{text}" for text in formulas]
    assert spreadsheet_safe(frame).to_dict("list") == {
        "'=a": quoted,
        "b": quoted,
        "c": harmless,
        "d": [-1.5] * 6,
    }
    assert frame["=a"].tolist() == formulas
