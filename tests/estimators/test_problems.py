"""Ratios, worst groups and formulas over groups, from training to the certificate."""

import json

import numpy as np
import pytest
from helpers import fit, people
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve

import derand_torch as dr

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

BATCH = people(2400)
X, Y, GROUP = (each.numpy() for each in BATCH)
PLAIN = LogisticRegression().fit(X, Y)
EQUAL_PRECISION = "gap(precision())"
AVERAGE_ODDS = "gap(0.5 * tpr() + 0.5 * fpr())"
WORST = "max(worst(fnr()), worst(fpr()))"


def counted(formula, accepted):
    accepted = np.asarray(accepted).ravel() == 1
    groups = [group == GROUP for group in (0, 1)]
    fpr, tpr = (np.array([accepted[own & (label == Y)].mean() for own in groups]) for label in (0, 1))
    return {
        EQUAL_PRECISION: np.ptp([Y[own & accepted].mean() for own in groups]),
        AVERAGE_ODDS: np.ptp(tpr + fpr) / 2,
        WORST: max(*fpr, *(1 - tpr)),
    }[formula]


def classifier(*constraints, **settings):
    return dr.Classifier(FrozenEstimator(PLAIN), constraints, **settings).fit(X, Y, GROUP)


@pytest.mark.parametrize("strategy", [dr.Auto(), dr.Distill()], ids=lambda each: each.name)
@pytest.mark.parametrize("gap", [EQUAL_PRECISION, AVERAGE_ODDS])
def test_a_gap_of_a_ratio_or_a_formula_is_met_saved_and_certified(gap, strategy, tmp_path):
    dr.save(classifier(f"{gap} <= 0.02", strategy=strategy, smoothing=False), tmp_path / "model")
    model = dr.load(tmp_path / "model")
    accepted = model.predict(X)
    assert counted(gap, accepted) <= 0.02 < counted(gap, PLAIN.predict(X))
    assert (accepted != Y).mean() < (PLAIN.predict(X) != Y).mean() + 0.06
    (check,) = dr.certify(model, X, Y, GROUP).constraints
    assert check.low <= check.value == pytest.approx(counted(gap, accepted))


@pytest.mark.parametrize("strategy", [dr.Auto(), dr.Distill()], ids=lambda each: each.name)
def test_the_f_score_is_that_of_the_best_cut(strategy):
    precision, recall, _ = precision_recall_curve(Y, PLAIN.decision_function(X))
    model = classifier(objective="maximize fscore()", strategy=strategy)
    assert f1_score(Y, model.predict(X)) > (2 * precision * recall / (precision + recall)).max() - 0.005


@pytest.mark.parametrize("strategy", [dr.Auto(), dr.Distill()], ids=lambda each: each.name)
def test_the_worst_group_does_better_than_under_any_cut(strategy):
    scores = PLAIN.decision_function(X)
    best = min(counted(WORST, scores > cut) for cut in np.linspace(-1, 1, 41))
    assert counted(WORST, classifier(objective=WORST, strategy=strategy).predict(X)) < best - 0.02


@pytest.mark.parametrize("gap", [EQUAL_PRECISION, AVERAGE_ODDS])
def test_the_callbacks_meet_such_a_gap_with_the_f_score_as_objective(gap):
    problem = dr.Problem(f"{gap} <= 0.02", objective=dr.fscore())
    _, post = fit(dr.Linear(problem, BATCH[0]), BATCH, dr.VarBin(strict=True), dr.Hashing(strict=True))
    for model in post.models.values():
        accepted = model(BATCH[0])
        assert counted(gap, accepted) <= 0.02
        assert f1_score(Y, accepted) > f1_score(Y, PLAIN.predict(X)) - 0.07


def test_a_class_mean_takes_constraints():
    accepted = classifier(f"{AVERAGE_ODDS} <= 0.02", objective="gmean()").predict(X)
    assert counted(AVERAGE_ODDS, accepted) <= 0.02
    assert np.sqrt(accepted[Y == 1].mean() * (1 - accepted[Y == 0].mean())) > 0.74


def test_a_release_that_cannot_read_the_problem_is_told_so_by_the_format(tmp_path):
    dr.save(classifier(objective=dr.worst(dr.error())), tmp_path / "model")
    assert json.loads((tmp_path / "model" / "model.json").read_text())["format_version"] == 3


@pytest.fixture(scope="module")
def model():
    """It declines a fifth of the rows, so the ratio of declines is far below that of approvals."""
    return classifier("positive_rate() >= 0.75")


def certify(model, constraint):
    return dr.certify(model, X, Y, GROUP, problem=dr.Problem(constraint))


def shares_of(model, label):
    return np.array([(model.predict(X)[group == GROUP] == label).mean() for group in (0, 1)])


@pytest.mark.parametrize("label", [0, 1])
def test_four_fifths_is_shown_as_the_ratio_of_the_outcome_that_it_names(model, label):
    shares = shares_of(model, label)
    statement = certify(model, dr.four_fifths(label=label))
    assert f"The ratio is {shares.min() / shares.max():.4f}" in str(statement)
    assert "must be at least 0.80" in str(statement)
    assert f"the share decided {label}" in str(statement)


def test_the_other_outcome_does_not_fail_unseen(model):
    shares = shares_of(model, 0)
    statement = certify(model, dr.four_fifths(0.6))
    assert statement.verdict == "holds"
    assert f"For the outcome '0' the ratio is {shares.min() / shares.max():.2f}" in str(statement)


@pytest.mark.parametrize(
    ("text", "side"),
    [
        ("four_fifths({})", -1),
        ("tpr(group=0) >= {} * tpr()", -1),
        ("{} * fpr(group=0) >= fpr(group=1)", 1),
    ],
)
def test_the_proven_ratio_is_the_tightest_limit_that_holds(model, text, side):
    ratio = certify(model, text.format(0.9)).constraints[0].as_ratio
    assert ratio.low < min(ratio.value, ratio.proven) < max(ratio.value, ratio.proven) < ratio.high
    assert certify(model, text.format(ratio.proven + side * 1e-4)).verdict == "holds"
    assert certify(model, text.format(ratio.proven - side * 1e-4)).verdict != "holds"


def test_the_command_trains_and_reports_them(derand, table, project):
    constraints = f'task.constraints=["{AVERAGE_ODDS} <= 0", "four_fifths(label=no)"]'
    objective = f"task.objective='{WORST}'"
    code, out, err = derand(
        "train", *table, "task=custom", constraints, objective, "+strategy=varbin", "out=run"
    )
    assert code == 0, err
    assert "Furthest apart" in out
    assert "“no” is at least 0.80 times that of any other (the figures are the ratio)" in out
    _, check = json.loads((project / "run" / "certificate.json").read_text())["strategies"]["varbin"][
        "constraints"
    ]
    assert f"test {check['as_ratio']['value']:.4f}" in out
    assert f"{check['as_ratio']['low']:.4f} to" in (project / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("constraint", "message"),
    [("tpr(group=7) >= 0.5", "has no value 7"), ("share(0, 0.5) <= 0.5", "for a regression")],
)
def test_what_cannot_be_fitted_is_refused_before_the_estimator_is(constraint, message):
    with pytest.raises(dr.DerandError, match=message):
        dr.Classifier(LogisticRegression(C="cannot be fitted"), constraint).fit(X, Y, GROUP)


def test_precision_is_not_taken_for_independent_of_the_false_positives_that_it_counts():
    accepted = PLAIN.predict(X)

    def proven(formula, confidence):
        problem = dr.Problem(f"{formula} <= 0")
        return (
            dr.certify_decisions(accepted, Y, GROUP, problem=problem, confidence=confidence)
            .constraints[0]
            .proven
        )

    by_union = proven("precision()", 0.975) + proven("-fpr()", 0.975)
    assert proven("precision() - fpr()", 0.95) == pytest.approx(by_union)


def test_a_group_too_small_for_a_ratio_is_told_so_as_a_ratio():
    few = np.arange(len(Y)) < 60
    with pytest.warns(
        dr.DerandWarning, match=r"moves the ratio by about 0\.1.*support a ratio of about 0\.7"
    ):
        dr.Classifier(FrozenEstimator(PLAIN), dr.four_fifths(0.95)).fit(X, Y, few)
