import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import derand_torch as dr
from derand_torch.app.audit.periods import periods_of
from derand_torch.app.cli import main
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.paired import changes
from derand_torch.kernels.output import Output
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

INPUTS = ["income", "debt", "tenure"]


def loans(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{row:06d}" for row in range(rows)],
            "sex": random.choice(["Female", "Male"], rows),
            "month": np.repeat(["2026-01", "2026-02", "2026-03"], rows // 3),
            "income": random.normal(size=rows).round(3),
            "debt": random.normal(size=rows).round(3),
            "tenure": random.choice(["owns", "rents", "other"], rows, p=[0.9, 0.07, 0.03]),
        }
    )
    merit = frame["income"] - frame["debt"] + random.normal(size=rows)
    return frame.assign(repaid=np.where(merit > 0, "good", "bad"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The old one reads fewer columns, and has the other label as its positive one."""
    folder = tmp_path_factory.mktemp("models")
    frame = loans(3000, 0)
    limit = ["gap(positive_rate()) <= 0.1"]
    fits = {
        "new": (dr.Classifier(constraints=limit), INPUTS),
        "old": (dr.Classifier(LogisticRegression(), constraints=limit, positive="bad"), ["income"]),
    }
    for name, (model, columns) in fits.items():
        dr.save(model.fit(frame[columns], frame["repaid"], sensitive_features=frame["sex"]), folder / name)
    return folder


@pytest.fixture
def audit(models, tmp_path, capsys):
    def run(frame, *flags, model=models / "new"):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        arguments = ["audit", model, "--out", tmp_path / "out", tmp_path / "rows.csv", *flags]
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return run


def test_flips_and_changes_are_those_that_pandas_counts(audit, models, tmp_path):
    frame = loans(3000, 1)
    frame["repaid"] = frame["repaid"].where(frame["month"] < "2026-03")
    status, said = audit(frame, "--against", models / "old", "--keep", "id,sex")
    frame = frame.assign(**{name: dr.load(models / name).predict(frame) for name in ("old", "new")})
    flipped = frame[frame["old"] != frame["new"]]

    written = pd.read_csv(tmp_path / "out/flips.csv", dtype={"id": str})
    assert (
        written.to_numpy().tolist()
        == flipped.reset_index()[["id", "sex", "index", "old", "new"]].to_numpy().tolist()
    )
    against = json.loads((tmp_path / "out/certificate.json").read_text())["against"]
    found = {
        (each["group"], way["old"]): way["rows"]
        for each in against["flips"][1:]
        for way in each["directions"]
    }
    assert found == {
        (f"sex is {sex!r}", old): n for (sex, old), n in flipped.value_counts(["sex", "old"]).items()
    }
    assert status == 0 and f"All rows: {len(flipped):,} of 3,000 decisions flip" in said

    error, gap = against["changes"]
    known = frame.dropna()
    for name in ("old", "new"):
        assert error[name] == pytest.approx((known[name] != known["repaid"]).mean())
        assert gap[name] == pytest.approx(np.ptp((frame[name] == "good").groupby(frame["sex"]).mean()))
    each_row = (known["new"] != known["repaid"]).astype(int) - (known["old"] != known["repaid"])
    assert error["high"] - error["change"] == pytest.approx(1.96 * each_row.sem(), rel=0.1)

    audit(frame)
    assert not (tmp_path / "out/flips.csv").exists()


@pytest.mark.parametrize("repeats", [1, 4])
def test_paired_intervals_cover_the_true_change(repeats):
    """The old model accepts 50% and 60% of two groups, and the new one 55% of both."""
    random = np.random.default_rng(0)
    covered = []
    for _ in range(25):
        group = random.integers(0, 2, 1500).repeat(repeats)
        merit = random.random(1500).repeat(repeats)
        old, new = (torch.tensor(merit < share).long() for share in (0.5 + 0.1 * group, 0.55))
        labels = Labels.of(merit < 0.5, group, key=np.arange(1500).repeat(repeats))
        compiled = CompiledProblem(dr.Problem(dr.demographic_parity(0.1)), Output("binary"), labels)
        error, gap = changes(old, new, Measured(compiled, new, labels), 0.9)
        covered.append([error.low <= 0 <= error.high, gap.low <= -0.1 <= gap.high])
    assert (np.mean(covered, axis=0) >= 0.76).all()


def test_drift_is_found_where_it_was_put_and_nowhere_else(audit, tmp_path):
    frame = loans(6000, 2)
    frame.loc[frame["month"] == "2026-02", "income"] += 1
    frame.loc[(frame["month"] == "2026-03") & (frame.index % 3 == 0), "tenure"] = "never seen"
    _, said = audit(frame, "--by", "month")
    table = pd.read_csv(tmp_path / "out/drift.csv").set_index(["period", "name"])
    moved = {("2026-02", "income"), ("2026-02", "the score"), ("2026-03", "tenure")}
    assert set(table.index[table["drifted"]]) == moved
    assert "Drift from training" in said and (tmp_path / "out/drift.png").stat().st_size

    trained = loans(3000, 0)["income"]
    edges = [-np.inf, *trained.quantile(np.arange(1, 10) / 10), np.inf]
    shares = np.histogram(frame["income"][frame["month"] == "2026-02"], edges)[0] / 2000
    assert table["psi"]["2026-02", "income"] == pytest.approx((shares - 0.1) @ np.log(shares / 0.1), rel=0.02)


@pytest.mark.parametrize(
    "in_order", [["Q4 2023", "Q1 2024", "Q2 2024"], ["W2", "W10", "W11"], ["-2", "-1", "1.5", "10"]]
)
def test_periods_are_in_the_order_of_time(in_order):
    assert list(periods_of(pd.Series(in_order[::-1]))) == in_order


def test_blank_cells_and_the_word_missing_are_one_period():
    periods = periods_of(pd.Series(["missing", "north", None, "missing"]))
    assert {name: rows.tolist() for name, rows in periods.items()} == {"north": [1], "missing": [0, 2, 3]}


def test_a_few_rows_are_not_called_drift(audit, tmp_path):
    audit(loans(90, 3), "--by", "month")
    table = pd.read_csv(tmp_path / "out/drift.csv")
    assert (table["psi"] > 0.25).any() and not table["drifted"].any()


def test_a_model_without_a_record_of_training_is_held_against_the_first_period(audit, models, tmp_path):
    model = dr.load(models / "new")
    del model.module.origin["profile"]
    dr.save(model, tmp_path / "earlier")
    _, said = audit(loans(900, 4), "--by", "month", model=tmp_path / "earlier")
    assert "Drift from 2026-01, as the model holds no record" in said


@pytest.mark.parametrize("name", ["flips.csv", "drift.png", "rates.csv"])
def test_a_file_of_the_user_is_not_replaced(audit, models, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    status, said = audit(loans(90, 5), "--against", models / "old", "--by", "month")
    assert status == 1 and f"{name} that no audit wrote" in said
    assert (tmp_path / "out" / name).read_text() == "mine"
