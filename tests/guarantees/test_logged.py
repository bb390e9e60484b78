import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import MetricFrame, false_positive_rate, selection_rate, true_positive_rate
from scipy.stats import binomtest

import derand_torch as dr
from derand_torch.app.cli import main

LIMITS = ["gap(tpr()) <= 0.1", "gap(fpr()) <= 0.1", "gap(positive_rate()) <= 0.3", "fscore(2) >= 0.6"]
PROBLEM = dr.Problem(LIMITS)
FLAGS = ["--decisions", "approved", "--target", "repaid", "--groups", "sex,region"]
FLAGS += [part for limit in LIMITS for part in ("--constraint", limit)]


@pytest.fixture(scope="module")
def log():
    """Decisions are right four times in five, but a guess for the oldest in the north."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "sex": random.choice(["F", "M"], 30_000),
            "region": random.choice(["north", "south"], 30_000, p=[0.3, 0.7]),
            "age": 20 + random.binomial(40, 0.3, 30_000),
            "month": random.choice(["2026-01", "2026-02"], 30_000),
            "stake": random.choice([1.0, 2.5], 30_000),
            "repaid": random.integers(0, 2, 30_000),
        }
    )
    noise = np.where((frame["age"] > 34) & (frame["region"] == "north"), 0.5, 0.2)
    return frame.assign(approved=frame["repaid"] ^ (random.random(30_000) < noise))


def counted(frame):
    return frame.value_counts(dropna=False).reset_index(name="n")


def certified(frame, problem=PROBLEM, **more):
    return dr.certify_decisions(
        frame["approved"], frame["repaid"], frame[["sex", "region"]], problem=problem, **more
    )


def figures(document):
    """Every number and word of a certificate, but for those that name the file."""
    entry = document["strategies"]["decisions"]
    parts = [*entry["constraints"], entry["objective"], *entry["rates"], *document["caveats"]]
    cells = [cell for part in parts for cell in part.values() if not isinstance(cell, dict)]
    return [document["rows"], entry["verdict"], *cells]


@pytest.fixture
def audit(tmp_path, capsys):
    def run(frame, *flags, out="out"):
        frame.to_csv(tmp_path / "log.csv", index=False)
        status = main(["audit", str(tmp_path / "log.csv"), *flags, "--out", str(tmp_path / out)])
        said = "".join(capsys.readouterr())
        return said if status == 1 else json.loads((tmp_path / out / "certificate.json").read_text())

    return run


@pytest.mark.parametrize("weight", [None, "stake"])
def test_rates_and_gaps_are_those_of_fairlearn(log, weight):
    metrics = {"tpr": true_positive_rate, "fpr": false_positive_rate, "positive_rate": selection_rate}
    weights = weight and log[weight]
    theirs = MetricFrame(
        metrics=metrics,
        y_true=log["repaid"],
        y_pred=log["approved"],
        sensitive_features=log[["sex", "region"]],
        sample_params={name: {"sample_weight": weights} for name in metrics},
    )
    ours = certified(log, sample_weight=weights)
    assert [check.value for check in ours.constraints[:3]] == pytest.approx(theirs.difference().tolist())
    by_group = [rate for rate in ours.rates if rate.where]
    assert len(by_group) == 12
    for rate in by_group:
        assert rate.value == pytest.approx(
            theirs.by_group[rate.rate][tuple(rate.where["group"].split(" & "))]
        )


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("weight", [None, "stake"])
def test_rows_and_their_counts_give_one_certificate_in_python_and_from_a_file(log, audit, tmp_path, weight):
    log = log.assign(repaid=log["repaid"].where(log["age"] != 30).astype("Int64"))
    counts = counted(log)
    counts = pd.concat([counts, counts[:1].assign(sex="never", n=0)], ignore_index=True)
    problem = dr.Problem([*LIMITS, "cost(fn=3) <= 1"])
    flags = [
        *FLAGS,
        "--constraint",
        "cost(fn=3) <= 1",
        "--by",
        "month",
        *(["--weight", weight] if weight else []),
    ]

    expected = figures(certified(log, problem, sample_weight=weight and log[weight]).to_json())
    of_counts = certified(counts, problem, sample_weight=weight and counts[weight], count=counts["n"])
    assert figures(of_counts.to_json()) == pytest.approx(expected)
    assert figures(audit(log, *flags, out="rows")) == pytest.approx(expected)
    assert figures(audit(counts, *flags, "--count", "n", out="counts")) == pytest.approx(expected)
    for name in ("findings.csv", "periods.csv", "rates.csv"):
        tables = [pd.read_csv(tmp_path / folder / name) for folder in ("rows", "counts")]
        pd.testing.assert_frame_equal(*tables)
    assert "age is above 34" in pd.read_csv(tmp_path / "counts/findings.csv")["subgroup"][0]


def test_a_billion_rows_get_the_exact_binomial_interval_and_weights_do_not():
    rows = [700_000_000, 300_000_001]
    problem = dr.Problem("positive_rate() <= 0.3001")
    found = dr.certify_decisions([0, 1], problem=problem, count=rows)
    exact = binomtest(rows[1], sum(rows)).proportion_ci()
    (rate,) = (each for each in found.rates if each.rate == "positive_rate")
    assert (rate.low, rate.high, rate.rows) == pytest.approx((*exact, sum(rows)), abs=1e-9)
    assert found.verdict == "holds"
    assert dr.certify_decisions([0, 1], problem=problem, sample_weight=rows).verdict == "not enough data"


@pytest.mark.parametrize("count", [-1, 2.5, np.nan, np.inf, "many"])
def test_a_count_that_is_no_number_of_rows_is_refused(log, audit, count):
    counts = counted(log).astype({"n": object})
    counts.loc[3, "n"] = count
    with pytest.raises(dr.DerandError, match=r"in row 3 .* whole number of 0 or more"):
        certified(counts, count=counts["n"])
    assert "in row 3 (counted from 0), but a count of rows" in audit(counts, *FLAGS, "--count", "n")


def test_labels_and_decisions_may_be_words(log, audit):
    log = log[:3000]
    expected = figures(certified(log).to_json())
    labels = log["repaid"].map({1: "good", 0: "written off"})
    alike = log.assign(repaid=labels, approved=np.where(log["approved"], "good", "written off"))
    assert figures(certified(alike, positive="good").to_json()) == expected
    assert figures(audit(alike, *FLAGS, "--positive", "good")) == expected
    assert "--positive" in audit(alike, *FLAGS)

    refusals = np.where(log.index % 2, "decline", "refer")
    own = log.assign(repaid=labels, approved=np.where(log["approved"], "Approve", refusals))
    with pytest.warns(dr.DerandWarning, match="'decline', 'refer' all count as negative"):
        assert figures(certified(own, positive="good", accepted="Approve").to_json()) == expected
    assert figures(audit(own, *FLAGS, "--positive", "good", "--accepted", "approve")) == expected
    assert "--accepted" in audit(own, *FLAGS, "--positive", "good")
    assert "No decision is 'aprove'" in audit(own, *FLAGS, "--positive", "good", "--accepted", "aprove")


def test_python_and_the_command_take_the_same_label_as_positive(log, audit):
    log = log[:2000]
    expected = figures(certified(log).to_json())
    words = log.assign(**{name: np.where(log[name], "Yes", "no") for name in ("repaid", "approved")})
    assert figures(certified(words).to_json()) == figures(audit(words, *FLAGS)) == expected

    words = log.assign(**{name: np.where(log[name], "good", "bad") for name in ("repaid", "approved")})
    with pytest.warns(dr.DerandWarning, match="'good' is taken as the positive one"):
        assert figures(certified(words).to_json()) == expected
    with pytest.raises(dr.DerandError, match="Name the positive one"):
        certified(log.assign(repaid=np.where(log["repaid"], "paid", "unpaid")))


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
def test_a_label_that_is_not_known_yet_never_counts_as_negative(log, audit):
    log = log[:2000]
    is_known = log.index % 3 > 0
    expected = figures(certified(log.assign(repaid=log["repaid"].where(is_known))).to_json())
    assert figures(audit(log.assign(repaid=log["repaid"].where(is_known, "unknown")), *FLAGS)) == expected
    masked = np.ma.masked_array(log["repaid"], ~is_known)
    found = dr.certify_decisions(log["approved"], masked, log[["sex", "region"]], problem=PROBLEM)
    assert figures(found.to_json()) == expected

    pending = log.assign(repaid=np.where(is_known, np.where(log["repaid"], "good", "bad"), "pending"))
    assert "'bad', 'pending'. Leave a label blank" in audit(pending, *FLAGS, "--positive", "good")


def test_other_containers_give_the_same_certificate(log):
    log = log[:2000]
    groups = log[["sex", "region"]]
    expected = figures(certified(log, sample_weight=log["stake"]).to_json())
    decisions, y = torch.tensor(log["approved"].to_numpy()).bfloat16(), log["repaid"].to_numpy(np.float16)
    for group, more in [
        (pd.MultiIndex.from_frame(groups), {"sample_weight": log["stake"]}),
        ({**groups, "sample_weight": log["stake"]}, {}),
    ]:
        assert (
            figures(dr.certify_decisions(decisions, y, group, problem=PROBLEM, **more).to_json()) == expected
        )


def test_a_total_is_not_counted_again(log, audit):
    counts = counted(log)
    counts.loc[len(counts)] = pd.Series({"sex": "All", "approved": True, "n": len(log)})
    assert "The last row is a total" in audit(counts, *FLAGS, "--count", "n")


def test_a_log_without_labels_is_judged_on_what_needs_none(log, audit):
    flags = ["--decisions", "approved", "--groups", "sex", "--constraint", "demographic_parity(0.05)"]
    shares = log.groupby("sex")["approved"].mean()
    (check,) = audit(log.drop(columns="repaid"), *flags)["strategies"]["decisions"]["constraints"]
    assert (check["value"], check["verdict"]) == (pytest.approx(np.ptp(shares)), "holds")
    (check,) = audit(log.assign(approved="yes"), *flags)["strategies"]["decisions"]["constraints"]
    assert check["value"] == 0


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, FLAGS[:4] + FLAGS[6:], "--groups sex,race"),
        ({}, FLAGS[:2] + FLAGS[4:8], "with --target"),
        ({}, FLAGS[:6], "--constraint is empty"),
        ({}, FLAGS[2:], "its column of --decisions"),
        ({}, [*FLAGS, "--count", "repaid"], "a column of their own"),
        ({"approved": np.linspace(0, 1, 100)}, FLAGS, "compare them with your cut"),
        ({"approved": np.linspace(0, 1, 100)}, [*FLAGS, "--accepted", "1"], "compare them with your cut"),
        ({"approved": [1, None] * 50}, FLAGS, "every row needs a decision"),
    ],
)
def test_mistakes_are_named(log, audit, change, flags, message):
    assert message in audit(log[:100].assign(**change), *flags)


def test_an_audit_of_a_log_imports_no_training_library(log, tmp_path):
    counted(log).to_parquet(tmp_path / "log.parquet")
    program = (
        "import sys; from derand_torch.app.cli import main; status = main(sys.argv[1:]); "
        "print(status, list(sys.modules.keys() & {'lightning', 'hydra', 'mlflow', 'lightgbm'}))"
    )
    command = [sys.executable, "-c", program, "audit", tmp_path / "log.parquet", *FLAGS, "--count", "n"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("\n0 []\n")
