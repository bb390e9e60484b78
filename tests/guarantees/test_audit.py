import json
import re
from dataclasses import replace
from datetime import date
from hashlib import sha256
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch

import derand_torch as dr
from derand_torch.app.audit.periods import periods_of
from derand_torch.app.cli import main
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.source import table_source
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.hashing import fingerprint
from derand_torch.saving.save_load import load, save

ODD_CITY = "[red]Ely\x1b[0m"


def loans(rows, seed, planted=False):
    """The sign of the score tells the outcome nine times in ten, except among women in one city."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "score": (random.choice([-1, 1], rows) * (0.2 + random.exponential(size=rows))).round(4),
            "=city": random.choice(["Bath", "York", ODD_CITY], rows),
            "age": np.where(random.random(rows) < 0.1, np.nan, random.integers(20, 70, rows)),
            "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
            "sex": random.choice(["Female", "Male"], rows),
        }
    )
    noise = np.where(planted & (frame["=city"] == ODD_CITY) & (frame["sex"] == "Female"), 0.5, 0.1)
    return frame.assign(repaid=np.where((frame["score"] > 0) ^ (random.random(rows) < noise), "yes", "no"))


@pytest.fixture(scope="module")
def make_model(make_case, tmp_path_factory):
    def make(frame, *constraints, slopes=(1.0,), **settings):
        folder = tmp_path_factory.mktemp("model")
        frame.to_csv(folder / "train.csv", index=False)
        data = prepare(table_source(folder / "train.csv", "repaid", groups=["sex"]), seed=0)
        train, schema = data.splits["train"], data.schema
        weights = torch.zeros(1, len(slopes), train.x.shape[1])
        weights[0, :, schema.feature_names.index("score")] = torch.tensor(slopes)
        settings |= {"slopes": weights, "levels": schema.levels}
        case = make_case(train.x, train.labels.y, train.labels.attributes, constraints, **settings)
        model = dr.Threshold().fit(case.ensemble, case.data)
        save(model, folder / "model", schema=schema, problem=case.compiled.problem, strategy="threshold")
        return folder / "model"

    return make


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(loans(3000, 0), "gap(error()) <= 0.06")


@pytest.fixture
def audit(model, tmp_path, capsys):
    def run(frame, *flags, model=model):
        frame.to_csv(tmp_path / "new.csv", index=False)
        status = main(["audit", str(model), str(tmp_path / "new.csv"), *map(str, flags)])
        return status, "".join(capsys.readouterr())

    return run


def test_the_audit_finds_a_planted_subgroup_and_writes_its_evidence(audit, model, tmp_path):
    frame = loans(6000, 1, planted=True)
    status, said = audit(frame, "--out", tmp_path / "audit", "--top", 1, "--prior", "=City=3")
    wrong = load(model).predict(frame) != frame["repaid"]
    assert status == 0
    assert f"Where =city is {ODD_CITY!r} and sex is 'Female', the " in said
    assert said.count("Where") == 1
    assert "\x1b" not in said

    findings = pd.read_csv(tmp_path / "audit/findings.csv")
    worst = findings[findings["metric"] == "error rate"].iloc[0]
    assert worst["subgroup"].startswith("'=city")
    assert worst["value"] == pytest.approx(
        wrong[(frame["=city"] == ODD_CITY) & (frame["sex"] == "Female")].mean()
    )
    assert (findings["value"] - findings["rest"]).round(9).is_monotonic_decreasing
    assert not findings["subgroup"].str.contains("repaid").any()
    (check,) = json.loads((tmp_path / "audit/certificate.json").read_text())["strategies"]["threshold"][
        "constraints"
    ]
    assert check["verdict"] == "fails"
    assert check["value"] == pytest.approx(np.ptp(wrong.groupby(frame["sex"]).mean().to_numpy()))
    assert pd.read_csv(tmp_path / "audit/rates.csv")["value"][0] == pytest.approx(wrong.mean())


@pytest.mark.parametrize(
    ("rows", "planted", "statuses"),
    [(6000, False, [0, 0, 0]), (200, False, [0, 3, 0]), (6000, True, [3, 3, 3])],
)
def test_exit_status_for_pipelines(audit, rows, planted, statuses):
    frame = loans(rows, 1, planted)
    assert [audit(frame, "--fail-on", reason)[0] for reason in ("fails", "unproven", "findings")] == statuses


def test_bands_dates_missing_cells_and_unused_columns_are_searched(audit, tmp_path):
    frame = loans(6000, 1).assign(bonus=lambda rows: np.where(rows.index % 10 == 0, rows.index + 1, 0))
    oldest, latest = (frame[name].quantile(0.8, "lower") for name in ("age", "joined"))
    subgroups = {
        f"age is above {oldest:g}": frame["age"] > oldest,
        "age is missing": frame["age"].isna(),
        f"joined is after {latest:%Y-%m-%d}": frame["joined"] > latest,
        "bonus is above 0": frame["bonus"] > 0,
    }
    flipped = np.any(list(subgroups.values()), axis=0)
    frame.loc[flipped, "repaid"] = np.where(frame["score"][flipped] > 0, "no", "yes")
    audit(frame, "--out", tmp_path / "audit")
    found = pd.read_csv(tmp_path / "audit/findings.csv").query("metric == 'error rate'").set_index("subgroup")
    assert {name: found["rows"][name] for name in subgroups} == {n: r.sum() for n, r in subgroups.items()}


@pytest.mark.parametrize(
    ("label", "slopes", "objective", "metric"),
    [
        (lambda rows: rows["score"].clip(0, 1), [1.0], "squared_error()", "squared error"),
        (
            lambda rows: np.select([rows["score"] < -2, rows["score"] < 0], "ab", "c"),
            [0, -1, 1],
            "gmean()",
            "error rate",
        ),
        (lambda rows: np.where(rows["score"] > 0, "yes", "no"), [1.0, -1.0], "tpr(head=1)", "rate"),
    ],
)
def test_regression_multiclass_and_heads(audit, make_model, label, slopes, objective, metric):
    model = make_model(loans(2000, 0).assign(repaid=label), slopes=slopes, objective=objective)
    frame = loans(3000, 1)
    frame["repaid"] = label(
        frame.assign(score=frame["score"].where(frame["=city"] != "York", -frame["score"]))
    )
    status, said = audit(frame, "--fail-on", "findings", "--top", 100, model=model)
    assert status == 3
    assert "Constraints: none" in said
    assert any("Where =city is 'York', the" in line and metric in line for line in said.splitlines())


def test_errors_by_label(audit, model, tmp_path):
    frame = loans(6000, 1, planted=True)
    audit(frame, "--by-label", "--out", tmp_path / "audit")
    found = pd.read_csv(tmp_path / "audit/findings.csv").set_index(["subgroup", "metric"])["value"]
    women = frame[frame["sex"] == "Female"]
    wrong = (load(model).predict(women) != women["repaid"]).groupby(women["repaid"]).mean()
    assert found["sex is 'Female'", "false-negative rate"] == pytest.approx(wrong["yes"])
    assert found["sex is 'Female'", "false-positive rate"] == pytest.approx(wrong["no"])


def test_an_unseen_group_and_a_tiny_file_are_reported(audit):
    frame = loans(20, 1)
    frame["sex"] = frame["sex"].replace("Male", "Other")
    status, said = audit(frame)
    assert f"{(frame['sex'] == 'Other').sum()} rows have a group that training did not see" in said
    assert status == 0
    assert "not enough data" in said
    assert "none has the 30 rows" in said


def test_mistakes_end_in_one_line(audit, model, tmp_path):
    frame = loans(100, 1)
    save(load(model).module, tmp_path / "bare")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/certificate.json").write_text("{}")
    for (status, said), expected in [
        (audit(frame.drop(columns="repaid")), "repaid"),
        (audit(frame[:0]), "rows"),
        (audit(frame, "--prior", "agee=2"), "Did you mean 'age'"),
        (audit(frame, "--by", "joind"), "Did you mean 'joined'"),
        (audit(loans(300, 1), "--by", "score"), "fewer values"),
        (audit(frame, "--constraint", "tprr() >= 0.5"), "tpr"),
        (audit(frame, "--constraint", "squared_error() <= 1"), "does not fit"),
        (audit(frame, "--confidence", 95), "confidence"),
        (audit(frame, "--out", tmp_path / "new.csv"), "is a file"),
        (audit(frame, "--out", tmp_path / "run"), "no audit wrote"),
        (audit(frame, model=tmp_path / "bare"), "feature encoding"),
    ]:
        assert (status, said.count("\n")) == (1, 1)
        assert expected in said
    assert (tmp_path / "run/certificate.json").read_text() == "{}"
    assert [audit(frame, "--out", tmp_path / "twice")[0] for _ in range(2)] == [0, 0]
    with pytest.raises(SystemExit, match="2"):
        audit(frame, "--prior", "age=0")


def checks_in(folder):
    return json.loads((folder / "certificate.json").read_text())["strategies"]["threshold"]["constraints"]


def spread(values, frame, column="sex"):
    return np.ptp(pd.Series(np.asarray(values), frame.index).groupby(frame[column]).mean().to_numpy())


def test_the_certificate_names_its_model_its_file_and_its_date(audit, model, tmp_path):
    _, said = audit(loans(200, 1), "--out", tmp_path / "audit")
    certificate = json.loads((tmp_path / "audit/certificate.json").read_text())
    (entry,) = certificate["strategies"].values()
    assert entry["checksum"] == json.loads((model / "model.json").read_text())["checksum"]
    assert certificate["data"] == {
        "name": "new.csv",
        "digest": sha256((tmp_path / "new.csv").read_bytes()).hexdigest(),
    }
    assert abs(date.fromisoformat(certificate["date"]) - date.today()).days <= 1
    shown = float(re.search(r"gap\(error\(\)\) is at most (\S+), with 95% confidence", said)[1])
    assert 0 <= shown - entry["constraints"][0]["proven"] < 0.001


@pytest.mark.parametrize("labels", ["absent", "blank", "partly in"])
def test_other_limits_are_checked_without_labels(audit, model, tmp_path, labels):
    frame = loans(2000, 1)
    frame["repaid"] = frame["repaid"].where(frame.index < (1000 if labels == "partly in" else 0))
    frame = frame.drop(columns="repaid") if labels == "absent" else frame
    limits = ["demographic_parity(0.1)", "gap(positive_rate(), by='=city') <= 0.2"]
    flags = [f"--constraint={limit}" for limit in limits]
    status, said = audit(frame, *flags, "--out", tmp_path / "audit", "--fail-on", "unproven")
    accepted = load(model).predict(frame) == "yes"
    assert status == 0
    assert [check["value"] for check in checks_in(tmp_path / "audit")] == pytest.approx(
        [spread(accepted, frame), spread(accepted, frame, "=city")]
    )
    assert ("error() cannot be measured" in said) == (labels != "partly in")
    assert "\x1b" not in said
    assert audit(frame, *flags, "--fail-on", "findings")[0] == (labels != "partly in")


def test_a_constraint_that_needs_absent_labels_never_holds(audit, tmp_path):
    flags = ["--constraint=positive_rate() <= 0.9", "--constraint=fpr() <= 1", "--fail-on=unproven"]
    assert audit(loans(300, 1).drop(columns="repaid"), *flags, "--out", tmp_path / "audit")[0] == 3
    free, needy = checks_in(tmp_path / "audit")
    assert (free["verdict"], needy["verdict"], needy["value"]) == ("holds", "not enough data", None)


def test_each_period_is_audited_as_it_would_be_alone(audit, tmp_path):
    months = {"Nov": loans(4000, 1), "Feb": loans(4000, 2), "Dec": loans(2500, 3, planted=True)}
    frame = pd.concat([rows.assign(month=month) for month, rows in months.items()])
    out = tmp_path / "audit"
    limit = "--constraint=gap(error()) <= 0.055"
    status, said = audit(frame, limit, "--by", "Month", "--out", out, "--fail-on", "fails")
    table = pd.read_csv(out / "periods.csv").query("name != 'error()'")
    assert table["period"].tolist() == ["Feb", "Nov", "Dec"]
    assert (status, checks_in(out)[0]["verdict"], table["verdict"].iloc[-1]) == (3, "holds", "fails")
    assert re.search(r"Dec +2,500 +0\.\d+ +at most 0\.\d+ +fails", said)
    assert (out / "periods.png").read_bytes().startswith(b"\x89PNG")

    audit(months["Dec"], limit, "--out", out)
    names = ["value", "low", "high", "proven"]
    assert table[names].iloc[-1].tolist() == pytest.approx([checks_in(out)[0][name] for name in names])
    assert not list(out.glob("periods.*"))
    (out / "periods.csv").write_text("mine")
    assert [audit(frame, *flags, "--out", out)[0] for flags in ([], ["--by=month"])] == [0, 1]
    assert (out / "periods.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["10", "9", None], ["9", "10", "missing"]),
        (["13/01/2024", "02/12/2023"], ["02/12/2023", "13/01/2024"]),
        (["Jan 2024", "Dec 2023", "Apr 2024"], ["Dec 2023", "Jan 2024", "Apr 2024"]),
        (["2024-02", "2023-11"], ["2023-11", "2024-02"]),
        (["west", "east"], ["east", "west"]),
        (pd.date_range("2023-12-01", "2024-02-20").astype(str), ["2023-12", "2024-01", "2024-02"]),
    ],
)
def test_periods_come_in_the_order_of_time(values, expected):
    periods = periods_of(pd.Series(values, name="when"))
    assert list(periods) == expected
    assert sorted(np.concatenate(list(periods.values()))) == list(range(len(values)))


def test_weights_and_keys_reach_the_certificate_and_the_search(audit, model, tmp_path):
    plain = load(model)
    save(plain, tmp_path / "keyed", schema=replace(plain.schema, key="id", weight="w"))
    frame = loans(300, 1).assign(id=range(300), w=lambda rows: 1 + rows["score"].abs())
    results = []
    for copies in (1, 20):
        out = tmp_path / f"audit{copies}"
        audit(pd.concat([frame] * copies), "--out", out, model=tmp_path / "keyed")
        results.append((checks_in(out)[0], len(pd.read_csv(out / "findings.csv"))))
    (once, _), (repeated, findings) = results
    wrong = plain.predict(frame) != frame["repaid"]
    errors = (wrong * frame["w"]).groupby(frame["sex"]).sum() / frame["w"].groupby(frame["sex"]).sum()
    assert once["value"] == pytest.approx(np.ptp(errors.to_numpy()))
    assert (repeated["proven"], repeated["rows"]) == pytest.approx((once["proven"], once["rows"]))
    assert findings == 0
    assert audit(pd.concat([frame] * 20), "--fail-on=findings")[0] == 3  # as if the copies were new people


def test_targets_beyond_the_training_range_are_counted_whole_and_prove_no_limit(audit, make_model, tmp_path):
    def rows(seed):
        return loans(1000, seed).assign(repaid=lambda rows: rows["score"].clip(0, 1))

    model = make_model(rows(0), "squared_error() <= 0.2", objective="squared_error()")
    assert audit(rows(1), "--fail-on=unproven", model=model)[0] == 0
    for count, verdict in ((1, "not enough data"), (400, "fails")):
        frame = rows(1)
        frame.loc[: count - 1, "repaid"] = 3.0
        _, said = audit(frame, "--out", tmp_path / "audit", model=model)
        (check,) = checks_in(tmp_path / "audit")
        assert check["value"] == pytest.approx(((load(model).predict(frame) - frame["repaid"]) ** 2).mean())
        assert (check["verdict"], check["proven"]) == (verdict, None)
        assert "the squared error has no bound" in said


def test_the_training_file_is_recognised_however_it_is_saved(audit, model, tmp_path):
    frame = loans(300, 0)
    marked = load(model)
    x, _ = marked.encode(frame)
    marked.module.origin = training_marks(fingerprint([x]).split(200))
    save(marked, tmp_path / "marked")
    shuffled = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    files = [shuffled, frame[:200], pd.concat([frame, loans(50, 1)]), frame[200:], loans(300, 1)]
    warned = ["was trained on" in audit(each, model=tmp_path / "marked")[1] for each in files]
    assert warned == [True, True, True, False, False]


def test_a_run_names_its_model_has_one_drift_and_knows_its_file(derand, project):
    assert derand("train", "dataset=abalone", "+strategy=hashing", "trainer.max_steps=20", "out=run")[0] == 0
    certificate = json.loads((project / "run/certificate.json").read_text())
    entry = certificate["strategies"]["hashing"]
    results = pd.read_csv("run/results.csv").set_index(["method", "split"])
    assert entry["drift"]["observed"] == pytest.approx(results["drift"]["hashing", "test"], abs=1e-12)
    assert (
        entry["checksum"] == json.loads((project / "run/models/hashing/model.json").read_text())["checksum"]
    )
    assert certificate["data"]["name"] == "abalone"
    _, _, warnings = derand(
        "audit", "run/models/hashing", files("derand_torch") / "data/datasets/abalone.csv.gz"
    )
    assert "was trained on" in warnings
