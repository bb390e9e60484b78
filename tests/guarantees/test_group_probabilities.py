import json
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import people
from scipy.special import softmax
from sklearn.base import clone

import derand_torch as dr
from derand_torch.errors import DerandError

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")
PARITY = dr.Problem(dr.demographic_parity(0.05))


def proxy(group, shares, seed=0):
    """Calibrated probabilities, which tell two groups apart with an AUC of 0.85."""
    noise = np.random.default_rng(seed).normal(size=(len(group), len(shares)))
    return softmax(1.04 * (1.04 * np.eye(len(shares))[group] + noise) + np.log(shares), axis=1)


def population(rows, shares=(0.7, 0.3), seed=0):
    """The groups' base rates are 0.5, 0.3 and 0.4, their TPRs 0.8, 0.6 and 0.7, and every FPR is 0.2."""
    random = np.random.default_rng([seed, 1])
    group = random.choice(len(shares), rows, p=shares)
    y = random.random(rows) < np.array([0.5, 0.3, 0.4])[group]
    accepted = random.random(rows) < np.where(y, np.array([0.8, 0.6, 0.7])[group], 0.2)
    return accepted, y, group, proxy(group, shares, seed)


def estimate(accepted, y, probabilities, problem=PARITY, **settings):
    return dr.certify_decisions(accepted, y, group_probabilities=probabilities, problem=problem, **settings)


def test_the_two_estimates_are_the_slope_and_the_weighted_means():
    accepted, y, _, p = population(5000)
    statement = estimate(accepted, y, p, dr.Problem(dr.demographic_parity(0.9), "error() <= 0.5"))
    gap, error = statement.constraints
    assert gap.value == pytest.approx(abs(np.polyfit(p[:, 1], accepted, 1)[0]), abs=1e-3)
    assert gap.weighted == pytest.approx(np.ptp(accepted @ p / p.sum(0)), abs=1e-3)
    assert (statement.verdict, gap.verdict, gap.proven, error.verdict) == (
        "estimated",
        "estimated",
        None,
        "holds",
    )
    assert f"{gap.weighted:.4f} by weighting" in str(statement) and "calibrated" in str(statement)


def test_three_groups_rates_are_found_although_their_base_rates_differ():
    accepted, y, _, p = population(200_000, (0.5, 0.3, 0.2))
    frame = pd.DataFrame(p, columns=["a", "b", "c"])
    statement = estimate(accepted, y, frame, dr.Problem(dr.equal_opportunity(0.05), dr.four_fifths()))
    rates = {rate.name: rate.value for rate in statement.rates}
    assert [rates[f"tpr(group='{name}')"] for name in frame] == pytest.approx([0.8, 0.6, 0.7], abs=0.015)
    ratio = statement.constraints[1].as_ratio
    assert ratio.low < 0.32 / 0.5 < ratio.high < 0.8 < ratio.weighted and statement.is_broken


def test_intervals_cover_the_true_gap():
    problem = dr.Problem(dr.equal_opportunity(0.05))
    checks = []
    for seed in range(60):
        accepted, y, _, p = population(6000, seed=seed)
        checks += estimate(accepted, y, p, problem, confidence=0.8).constraints
    assert 0.68 < np.mean([check.low <= 0.2 <= check.high for check in checks]) < 0.95
    assert np.mean([check.value for check in checks]) == pytest.approx(0.2, abs=0.02)
    assert np.mean([check.weighted for check in checks]) < 0.1


def test_sure_blank_and_counted_rows():
    accepted, y, group, p = population(3000)
    (known,) = dr.certify_decisions(accepted, y, group, problem=PARITY).constraints
    (sure,) = estimate(accepted, y, np.eye(2)[group]).constraints
    assert (sure.value, sure.weighted, sure.rows) == pytest.approx((known.value, known.value, known.rows))

    (plain,) = estimate(accepted[100:], y[100:], p[100:]).constraints
    blank = estimate(accepted, y, np.where(np.arange(3000)[:, None] < 100, np.nan, p))
    assert blank.constraints[0].value == pytest.approx(plain.value) and "100 rows are in no group" in str(
        blank
    )

    count = np.arange(3000) % 4
    (counted,) = estimate(accepted, y, p, count=count).constraints
    (repeated,) = estimate(*(each.repeat(count, axis=0) for each in (accepted, y, p))).constraints
    assert (counted.value, counted.high, counted.rows) == pytest.approx(
        (repeated.value, repeated.high, repeated.rows)
    )


@pytest.fixture(scope="module")
def rows():
    x, y, group = (each.numpy() for each in people(26_000))
    return x, y, group, pd.DataFrame(proxy(group, (0.5, 0.5)), columns=["p_a", "p_b"])


@pytest.mark.parametrize("strategy", [None, dr.Distill()], ids=["auto", "distill"])
def test_training_closes_the_gap_between_the_true_groups(rows, strategy, tmp_path):
    x, y, group, p = rows
    model = dr.Classifier(constraints=dr.demographic_parity(0.02), strategy=strategy)
    model.fit(x[:6000], y[:6000], group_probabilities=p[:6000])
    accepted = pd.Series(model.predict(x[6000:]))
    true_gap = np.ptp(accepted.groupby(group[6000:]).mean())
    assert true_gap < 0.06 < 0.25 < np.ptp(pd.Series(y).groupby(group).mean())
    known = clone(model).fit(x[:6000], y[:6000], group[:6000])
    assert model.score(x[6000:], y[6000:]) > known.score(x[6000:], y[6000:]) - 0.02

    dr.save(model, tmp_path / "model")
    for same in (pickle.loads(pickle.dumps(model)), dr.load(tmp_path / "model")):
        assert dr.certify(same, x[6000:], group_probabilities=p[6000:]).verdict == "estimated"
        (check,) = dr.certify(same, x[6000:], group=np.array(["a", "b"])[group[6000:]]).constraints
        assert check.value == pytest.approx(true_gap) and check.proven is not None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"group_probabilities": p.p_a}, "add a column that holds 1 - p"),
        (lambda p: {"group_probabilities": 100 * p}, "divide percentages by 100"),
        (lambda p: {"group_probabilities": p * 0.9}, "add up to 0.9, not 1"),
        (lambda p: {"group_probabilities": p.assign(p_a=p.p_a.shift())}, "a probability is from 0 to 1"),
        (lambda p: {"group_probabilities": p * 0 + 0.5}, "do not tell the groups apart"),
        (lambda p: {"group_probabilities": p[1:]}, "There are 500 rows"),
        (lambda p: {"group_probabilities": p, "sensitive_features": p.p_a > 0.5}, "given twice"),
    ],
)
def test_bad_probabilities_are_refused(rows, change, message):
    x, y, _, p = (each[:500] for each in rows)
    with pytest.raises(DerandError, match=message):
        dr.Classifier(constraints=dr.demographic_parity()).fit(x, y, **change(p))


def test_what_needs_true_groups_is_refused_before_the_table_is_read(rows, derand):
    table = (
        "dataset=table",
        "dataset.path=absent.csv",
        "dataset.target=y",
        "dataset.group_probabilities=[a,b]",
    )
    for setting in (
        "dataset.groups=[sex]",
        "dataset.use_groups=true",
        "task=roc_matching",
        "task.confidence=0.9",
    ):
        code, _, err = derand("train", *table, setting)
        assert code == 1 and "probabilities" in err, err
    with pytest.raises(DerandError, match="A confidence cannot be had"):
        dr.Classifier(constraints=dr.demographic_parity(), confidence=0.9).fit(
            *rows[:2], group_probabilities=rows[3]
        )


@pytest.mark.parametrize("model", ["linear", "boosted"])
def test_a_run_and_its_audits(rows, derand, project, model):
    x, y, group, p = rows
    frame = pd.DataFrame(x.round(3), columns=list("vwxyz")).assign(repaid=y, **p.round(2))
    frame[:6000].to_csv("loans.csv", index=False)
    frame.assign(sex=group)[6000:16_000].to_csv("new.csv", index=False)
    table = (
        "dataset=table",
        "dataset.path=loans.csv",
        "dataset.target=repaid",
        "dataset.group_probabilities=[p_a,p_b]",
    )
    code, out, err = derand(
        "train", *table, "task=demographic_parity", f"model={model}", "+strategy=auto", "out=run"
    )
    assert code == 0 and "by the slope" in out, err
    assert dr.load("run/models/auto").schema.inputs == list("vwxyz")
    assert (
        json.loads((project / "run/certificate.json").read_text())["strategies"]["auto"]["verdict"]
        == "estimated"
    )

    audit = "audit", "run/models/auto", "new.csv"
    loose, broken = (
        ("--constraint", "demographic_parity(0.5)"),
        ("--constraint", "positive_rate(group=p_a) <= 0.1"),
    )
    assert derand(*audit, *loose, "--fail-on", "fails")[0] == 0
    assert derand(*audit, *loose, "--fail-on", "unproven")[0] == 3
    assert derand(*audit, *broken, "--fail-on", "fails")[0] == 3
    assert (
        derand(
            *audit, "--constraint", "demographic_parity(0.12)", "--groups", "sex", "--fail-on", "unproven"
        )[0]
        == 0
    )
