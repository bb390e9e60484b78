"""Every rate against scikit-learn, Fairlearn or a count by hand."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from fairlearn import metrics as fair
from sklearn import metrics as sk

import derand_torch as dr
from derand_torch.rates import presets
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

random = np.random.default_rng(0)
ROWS = 500
GROUP, AGE, OLD, Y = (random.integers(count, size=ROWS) for count in (3, 4, 2, 2))
D = np.where(random.random(ROWS) < 0.5 + 0.15 * GROUP, Y, random.random(ROWS) < 0.3).astype(int)
Y3 = random.integers(3, size=ROWS)
D3 = np.where(random.random(ROWS) < 0.6, Y3, GROUP)
LABELS = Labels.of(Y, GROUP, age=AGE, old=OLD)


def measure(problem, decisions=D, labels=LABELS, width=1):
    compiled = CompiledProblem.of(problem, width, labels)
    return compiled.figures(compiled.terms(compiled.table(torch.as_tensor(decisions)[:, None], labels)[0]))


def value(rate, *args, levels=None, **settings):
    objective = dr.tpr(head=0) if getattr(rate, "head", None) is not None else None
    return measure(dr.Problem(rate <= 0, objective=objective, levels=levels), *args, **settings).violation


ORACLES = {
    dr.error: sk.zero_one_loss,
    dr.accuracy: sk.accuracy_score,
    dr.positive_rate: fair.selection_rate,
    dr.recall: sk.recall_score,
    dr.fpr: fair.false_positive_rate,
    dr.precision: sk.precision_score,
    dr.fscore: sk.f1_score,
}


@pytest.mark.parametrize("rate", ORACLES)
@pytest.mark.parametrize(
    ("where", "rows"),
    [({}, GROUP >= 0), ({"group": 1}, GROUP == 1), ({"group": 2, "age": 0}, (GROUP == 2) & (AGE == 0))],
)
def test_binary_rates_on_groups_and_intersections(rate, where, rows):
    expected = ORACLES[rate](Y[rows], D[rows])
    assert value(rate(**where)) == pytest.approx(expected)
    assert value(rate(**where), width=2) == pytest.approx(expected)


def test_f_beta_churn_and_the_other_label():
    assert value(dr.fscore(2)) == pytest.approx(sk.fbeta_score(Y, D, beta=2))
    assert value(dr.churn("old")) == pytest.approx((D != OLD).mean())
    assert value(dr.churn("old", old=1, group=0)) == pytest.approx((D != 1)[(OLD == 1) & (GROUP == 0)].mean())
    assert value(dr.precision(label=0)) == pytest.approx(sk.precision_score(Y, D, pos_label=0))


@pytest.mark.parametrize("label", range(3))
def test_three_classes(label):
    three = {"decisions": D3, "labels": Labels.of(Y3, GROUP, old=np.roll(Y3, 1)), "width": 3}
    for rate in (dr.positive_rate, dr.recall, dr.fpr, dr.precision, dr.fscore):
        assert value(rate(label=label), **three) == pytest.approx(ORACLES[rate](label == Y3, label == D3))
    assert value(dr.error(group=label), **three) == pytest.approx((D3 != Y3)[label == GROUP].mean())
    assert value(dr.churn("old"), **three) == pytest.approx((np.roll(Y3, 1) != D3).mean())


def test_a_gap_covers_every_class_and_class_means_follow_their_formulas():
    three = D3, Labels.of(Y3, GROUP), 3
    gaps = [fair.demographic_parity_difference(k == Y3, k == D3, sensitive_features=GROUP) for k in range(3)]
    assert measure(dr.Problem(dr.demographic_parity()), *three).disparity == pytest.approx(max(gaps))
    recall = sk.recall_score(Y3, D3, average=None)
    expected = {
        "gmean()": recall.prod() ** (1 / 3),
        "hmean()": 3 / (1 / recall).sum(),
        "qmean()": 1 - np.sqrt(((1 - recall) ** 2).mean()),
        "worst_class()": recall.min(),
    }
    assert {m: measure(dr.Problem(objective=m), *three).objective for m in expected} == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("preset", "oracle"),
    [
        (dr.demographic_parity, fair.demographic_parity_difference),
        (dr.equal_opportunity, fair.equal_opportunity_difference),
        (dr.equalized_odds, fair.equalized_odds_difference),
    ],
)
@pytest.mark.parametrize(("by", "groups"), [("group", GROUP), ("age", AGE)])
def test_parity_presets(preset, oracle, by, groups):
    figures, gap = measure(dr.Problem(preset(0.02, by))), oracle(Y, D, sensitive_features=groups)
    assert (figures.disparity, figures.violation) == pytest.approx((gap, gap - 0.02))
    assert figures.objective == pytest.approx(sk.zero_one_loss(Y, D))


def test_four_fifths_holds_up_to_fairlearns_ratio():
    ratio = fair.demographic_parity_ratio(Y, D, sensitive_features=GROUP)
    below, at, above = (measure(dr.Problem(dr.four_fifths(ratio + d))).violation for d in (-0.01, 0, 0.01))
    assert below < 0 < above
    assert at == pytest.approx(0, abs=1e-12)


def test_formulas():
    tpr = [sk.recall_score(Y[g == GROUP], D[g == GROUP]) for g in range(3)]
    t = [dr.tpr(group=g) for g in range(3)]
    assert value(1 - (t[0] - 2 * t[1]) / 4) == pytest.approx(1 - (tpr[0] - 2 * tpr[1]) / 4)
    assert value(sum(abs(a - b) for a, b in combinations(t, 2))) == pytest.approx(2 * np.ptp(tpr))
    problem = dr.Problem(t[0] >= 0.95 * t[2], "0.1 <= tpr(group=1) <= 0.2", objective=t[0] - dr.fpr())
    figures = measure(problem)
    assert figures.excess.tolist() == pytest.approx([0.95 * tpr[2] - tpr[0], 0.1 - tpr[1], tpr[1] - 0.2])
    assert problem.maximize
    assert figures.objective == pytest.approx(tpr[0] - fair.false_positive_rate(Y, D))


def test_heads_and_roc_matching():
    heads = np.stack([D, OLD, D * OLD, Y], axis=1)
    constraints, objective = presets.roc_matching(1, 0.01, [0.1, 0.3], 0.002)
    figures = measure(dr.Problem(constraints, objective=objective), heads, width=4)
    expected, own = [], GROUP == 1
    for head, target in enumerate([0.1, 0.3]):
        everyone, theirs = (Y, heads[:, head]), (Y[own], heads[own, head + 2])
        expected += [abs(fair.false_positive_rate(*each) - target) - 0.002 for each in (everyone, theirs)]
        expected += [abs(sk.recall_score(*everyone) - sk.recall_score(*theirs)) - 0.01]
    assert figures.excess.tolist() == pytest.approx(expected)
    assert figures.objective == pytest.approx((sk.recall_score(Y, D) + sk.recall_score(Y, OLD)) / 2)


def test_regression_and_histogram_matching():
    target, predicted = np.random.default_rng(1).random((2, ROWS), np.float32)
    predicted[:3] = 0, 0.5, 1
    figures = measure(dr.Problem(presets.histogram_matching(1, 0.01, 4)), predicted, Labels.of(target, GROUP))
    everyone, theirs = (np.histogram(p, 4, (0, 1))[0] / len(p) for p in (predicted, predicted[GROUP == 1]))
    assert figures.excess.tolist() == pytest.approx(abs(everyone - theirs) - 0.01)
    assert figures.objective == pytest.approx(sk.mean_squared_error(target, predicted))


@pytest.mark.parametrize("bound", ["precision() >= 0.6", "fscore(0.5) >= 0.6", "2 * precision() - 1 <= 0.3"])
def test_a_bound_on_a_ratio_is_linear_for_every_possible_set_of_decisions(bound):
    y = np.array([1, 1, 0, 1, 0, 0])
    compiled = CompiledProblem.of(dr.Problem(bound), 1, labels := Labels.of(y))
    every = np.array(list(product([0, 1], repeat=6)))
    met = (compiled.limits(compiled.terms(compiled.table(torch.tensor(every.T), labels))) <= 1e-12).all(1)
    hits, accepted = every @ y, every.sum(1)
    expected = {
        "p": (hits >= 0.6 * accepted - 1e-9) & (accepted > 0),
        "f": 1.25 * hits >= 0.6 * (0.25 * 3 + accepted) - 1e-9,
        "2": (hits <= 0.65 * accepted) & (accepted > 0),
    }
    assert met.tolist() == expected[bound[0]].tolist()


def test_accepting_nobody_misses_a_precision_bound():
    assert measure(dr.Problem("precision() >= 0.7"), 0 * D).violation == pytest.approx(0.7)


def test_costs_are_the_derivative_of_the_terms():
    compiled = CompiledProblem.of(dr.Problem(dr.equalized_odds(), "precision() >= 0.7"), 1, LABELS)
    weights = torch.linspace(-1, 1, 2 * len(compiled.rates) + 1, dtype=torch.float64)
    flips = torch.as_tensor(D)[:, None] ^ torch.eye(ROWS, 20, dtype=torch.long)
    before, after = (compiled.terms(compiled.table(d, LABELS)) for d in (torch.as_tensor(D)[:, None], flips))
    costs = compiled.costs(weights, compiled.row_counts(LABELS))[compiled.cells(LABELS)[:20, 0], 0]
    assert torch.allclose((after - before) @ weights * ROWS, costs * torch.as_tensor(1 - 2 * D[:20]))


def test_weighted_rows_count_as_repeated_ones():
    problem, times = dr.Problem(dr.equalized_odds()), torch.as_tensor(1 + AGE)
    weighted = measure(problem, D, Labels(LABELS.y, LABELS.attributes, weight=times.double()))
    repeated = measure(problem, D.repeat(1 + AGE), LABELS.map(lambda x: x.repeat_interleave(times)))
    assert torch.allclose(weighted.rates, repeated.rates)


def test_on_new_rows_a_rate_without_rows_is_nan_and_left_out():
    def on(rows, *constraints):
        compiled = CompiledProblem.of(dr.Problem(*constraints), 1, LABELS)
        table = compiled.table(torch.as_tensor(D[rows])[:, None], LABELS[torch.as_tensor(rows)])[0]
        return compiled.figures(compiled.terms(table))

    rows = GROUP < 2
    figures = on(rows, dr.equal_opportunity(0), "tpr(group=2) >= 0.9")
    gap = fair.equal_opportunity_difference(Y[rows], D[rows], sensitive_features=GROUP[rows])
    assert (figures.violation, figures.disparity) == pytest.approx((gap, gap))
    assert figures.excess.isnan().tolist() == [False, True]
    assert np.isnan(on(rows, "precision(group=2) >= 0.5").violation)


@pytest.mark.parametrize(
    ("names", "given", "code"),
    [
        (None, True, 1),
        (None, "false", 0),
        (["True", "False"], True, 0),
        ([1, 0], True, 0),
        (["Female", "Male"], " male", 1),
        (["Female", "Male"], 1, 1),
        ([1, 2], 1, 0),
        ([2.0, 1.0], 1, 1),
        ([0.5, 1.5], 1.5, 1),
    ],
)
def test_a_value_is_matched_by_name_before_number(names, given, code):
    found = value(dr.error(old=given), levels=names and {"old": names})
    assert found == pytest.approx((D != Y)[code == OLD].mean())
