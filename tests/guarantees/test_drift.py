import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import people
from scipy import stats

import derand_torch as dr
from derand_torch.guarantees import drift
from derand_torch.guarantees.certificate import certify_with_drift
from derand_torch.guarantees.drift import EnsembleOnRows, fresh_selectors
from derand_torch.solvers.rows import count_members, count_model

SLOPES = [[[1, 1, 0, 0, 0]], [[0, 1, 0, 0, 0]], [[1, 0, 1, 0, 0]]]
WEIGHTS = [0.45, 0.3, 0.25]


@pytest.fixture(scope="module")
def case(make_case):
    return make_case(*people(600), dr.equal_opportunity(0.05), slopes=SLOPES, weights=WEIGHTS)


def entry(case, strategy, **settings):
    model = strategy.fit(case.ensemble, case.data)
    certificate = certify_with_drift(
        case.compiled, {"it": model}, case.rows, ensemble=case.ensemble, **settings
    )
    return model, certificate.strategies["it"]


def by_hand(case):
    """f(x), and the rows of each rate."""
    x, labels = case.rows.blocks[0].args[0], case.rows.labels
    f = (x @ torch.tensor(SLOPES).float()[:, 0].T > 0).double() @ torch.tensor(WEIGHTS).double()
    return f, [labels.y >= 0, *((labels.y == 1) & (labels.attributes["group"] == g) for g in (0, 1))]


def test_theorem_2_equals_its_formula(case):
    f, subsets = by_hand(case)
    model, result = entry(case, dr.Threshold())
    assert [rate.bound for rate in result.drift.rates] == pytest.approx(
        [f.minimum(1 - f)[s].mean().item() for s in subsets]
    )
    decided = case.rows.decisions(model).double()
    assert result.drift.rates[1].observed == pytest.approx(
        (decided - f)[subsets[1]].mean().abs().item(), abs=1e-7
    )
    assert all(rate.observed <= rate.bound for rate in result.drift.rates)


def test_theorem_2_is_tight_when_every_vote_falls_one_way(make_case):
    case = make_case(*people(100), "tpr() >= 0.5", slopes=[[[0] * 5]] * 2, biases=[1, -1], weights=[0.7, 0.3])
    recall = entry(case, dr.Threshold())[1].drift.rates[1]
    assert (recall.observed, recall.bound) == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize("strategy", [dr.Hashing(clusters=8), dr.Hashing(), dr.LSH(), dr.VarBin(clusters=8)])
def test_theorems_3_and_4_equal_their_formula(case, strategy):
    f, subsets = by_hand(case)
    model, result = entry(case, strategy, confidence=0.8)
    cluster = model.explain(*case.rows.blocks[0].args).cluster
    for rate, subset in zip(result.drift.rates, subsets, strict=True):
        parts = [(f * (1 - f))[subset & (cluster == c)] for c in cluster[subset].unique()]
        variance = sum((len(part) / subset.sum()) ** 2 * part.mean() for part in parts)
        assert rate.bound == pytest.approx(math.sqrt(3 / 0.2 * variance), rel=1e-5)
        assert rate.bias == (0 if strategy.name == "varbin" else 2**-33)
    assert ("Theorem 4" if strategy.name == "varbin" else "Theorem 3") in result.drift.theorem


@pytest.mark.parametrize("strategy", [dr.Hashing, dr.VarBin])
@pytest.mark.parametrize("classes", [1, 3])
def test_over_many_draws_the_bounds_fail_no_more_often_than_delta(make_case, strategy, classes):
    x, y, group = people(200)
    slopes = torch.randn(3, classes, 5, generator=torch.Generator().manual_seed(0))
    case = make_case(x, y, group, "gap(error()) <= 0.1", slopes=slopes, weights=WEIGHTS)
    lottery, results = EnsembleOnRows(case.ensemble, case.compiled, case.rows), []
    for seed in range(50):
        model = strategy(seed=seed, clusters=4).fit(case.ensemble, case.data)
        results.append(lottery.drift(model, count_model(model, case.compiled, case.rows), 0.3)[0].rates)
    observed, bound, deviation = (
        np.array([[getattr(rate, name) for rate in rates] for rates in results])
        for name in ("observed", "bound", "deviation")
    )
    assert (observed > bound).any(1).mean() <= 0.3
    assert 0 < ((observed / deviation) ** 2).mean(0).max() <= 1


def test_lemma_1_and_the_advice_are_tight_when_clusters_move_as_one(make_case):
    x, y, group = people(400)
    case = make_case(x, y * 0, group, slopes=[[[0] * 5]] * 2, biases=[1, -1], weights=[0.8, 0.2])
    advice = EnsembleOnRows(case.ensemble, case.compiled, case.rows).advice(0.101, 0.1)
    assert (advice.typical, advice.guaranteed) == (16, 157)
    models = [dr.Hashing(seed=seed, clusters=16).fit(case.ensemble, case.data) for seed in range(200)]
    spread = np.std([model(x).double().mean() for model in models])
    result = entry(case, dr.Hashing(clusters=16))[1].drift.rates[0]
    assert result.deviation == pytest.approx(0.1)
    assert spread == pytest.approx(0.1, rel=0.15)
    assert entry(case, dr.Hashing(clusters=157), confidence=0.9)[1].drift.bound == pytest.approx(
        0.101, rel=0.03
    )


def test_the_lower_bound_by_brute_force_on_four_points(make_case):
    copies = torch.tensor([5, 1, 3, 11])
    x = torch.arange(4.0).repeat_interleave(copies)[:, None]
    weights, f = [0.2, 0.25, 0.45, 0.1], np.array([0.2, 0.45, 0.9, 1.0])
    case = make_case(
        x, x[:, 0] > 1, None, slopes=[[[1]]] * 4, biases=[0.5, -0.5, -1.5, -2.5], weights=weights
    )
    unavoidable = entry(case, dr.Threshold())[1].drift.rates[0].unavoidable

    # A label that is 0, a fair coin or 1 makes a positive decision add 1, 0 or −1 to the error.
    classifiers = np.array(list(itertools.product((0, 1), repeat=4)))
    effects = np.array(list(itertools.product((1, 0, -1), repeat=4))) * (copies / 20).numpy()
    least_drift = np.abs((classifiers - f) @ effects.T).min(0)
    assert least_drift.max() >= unavoidable - 1e-9
    assert least_drift[(effects != 0).sum(1) == 1].max() == pytest.approx(unavoidable)


def test_models_chosen_by_data_get_no_upper_bound(case):
    case.data = replace(case.data, get_validation=lambda: case.rows)
    for strategy in (dr.Balanced(clusters=4), dr.BestIterate(), dr.Draw(), dr.Hashing(seeds=3)):
        result = entry(case, strategy)[1]
        assert result.drift.theorem is None
        assert result.drift.bound is None
        assert result.drift.usable_bound is None
        assert result.drift.observed > 0
        assert "upper bound on drift" in [each.bound for each in result.left_out]


@pytest.mark.parametrize(
    ("constraint", "outputs", "uncovered"),
    [
        ("precision() >= 0.5", 1, ["precision()"]),
        ("tpr(head=1) >= 0.5", 2, []),
        ("tpr(label=1) >= 0.5", 3, []),
        ("share(0.2, 0.6, group=1) <= 0.5", 1, ["squared_error()"]),
    ],
)
def test_every_kind_of_rate_is_measured_against_the_exact_ensemble(make_case, constraint, outputs, uncovered):
    slopes = torch.randn(3, outputs, 5, generator=torch.Generator().manual_seed(1))
    objective = "error(head=0)" if outputs == 2 else None
    case = make_case(*people(500), constraint, slopes=slopes, weights=WEIGHTS, objective=objective)
    compiled = case.compiled
    expected = case.ensemble.expected(count_members(case.ensemble.members, compiled, case.rows))
    for strategy in (dr.VarBin(), dr.Threshold()):
        model, result = entry(case, strategy)
        ours, theirs = (
            compiled.values(compiled.terms(t)) for t in (count_model(model, compiled, case.rows), expected)
        )
        assert [r.observed for r in result.drift.rates] == pytest.approx((ours - theirs).abs(), abs=1e-7)
        if strategy.name == "threshold" and compiled.output.kind == "regression":
            assert result.drift.bound is None
        else:
            assert [r.name for r in result.drift.rates if r.bound is None] == uncovered
            assert all(r.observed <= r.bound for r in result.drift.rates if r.bound is not None)


def test_on_large_data_the_bounds_come_from_thinned_rows_and_the_drift_from_all(case, make_case, monkeypatch):
    model, whole = entry(case, dr.VarBin())
    expected = certify_with_drift(
        case.compiled, {"it": model}, case.take(slice(None, None, 3)), ensemble=case.ensemble
    )
    monkeypatch.setattr(drift, "MOST_ROWS", 200)
    thinned = certify_with_drift(case.compiled, {"it": model}, case.rows, ensemble=case.ensemble)
    assert thinned.rows == 600
    found = thinned.strategies["it"].drift
    assert found == replace(expected.strategies["it"].drift, observed=whole.drift.observed)
    assert found.observed != expected.strategies["it"].drift.observed


def test_drift_is_the_largest_change_in_the_objective_or_a_constrained_rate(make_case):
    x, y, group = people(600)
    case = make_case(
        x, y, group, "fpr() <= 0.5", objective="tpr() - 9 * error()", slopes=SLOPES, weights=WEIGHTS
    )
    f, _ = by_hand(case)
    model, result = entry(case, dr.VarBin(clusters=4))
    change = model(x) - f
    objective = change[y == 1].mean() - 9 * (change * (1 - 2 * y)).mean()
    assert result.drift.observed == pytest.approx(max(abs(objective), abs(change[y == 0].mean())))
    bounds = {rate.name: rate.bound for rate in result.drift.rates}
    assert result.drift.bound == pytest.approx(bounds["tpr()"] + 9 * bounds["error()"])


@pytest.mark.parametrize("strategy", [dr.Hashing, dr.VarBin])
def test_the_usable_bound_pays_for_redraws_that_push_the_drift_up(make_case, strategy):
    """Only a draw whose recall is well above the ensemble's passes, so blind draws would flatter it."""
    x, y, group = people(200)
    recall = by_hand(make_case(x, y, group, slopes=SLOPES))[0][y == 1].mean().item()
    case = make_case(x, y, group, dr.tpr() >= recall + 0.015, slopes=SLOPES, weights=WEIGHTS)
    lottery = EnsembleOnRows(case.ensemble, case.compiled, case.rows)
    drifts = []
    for seed in range(30):
        model = strategy(seed=seed, clusters=4, strict=True).fit(case.ensemble, case.data)
        drifts.append(lottery.drift(model, count_model(model, case.compiled, case.rows), 0.3, case.data)[0])
    assert sum(each.observed > each.usable_bound + 1e-9 for each in drifts) <= stats.binom.ppf(0.99, 30, 0.3)
    assert all(0.015 <= each.usable_bound < each.bound for each in drifts)
    for selector in fresh_selectors(model, case.data, 0.3):
        assert model.replace(selector=selector)(x)[y == 1].double().mean() >= recall + 0.015


def test_the_usable_bound_is_a_quantile_of_the_drift_over_seeds(case):
    _, result = entry(case, dr.Hashing(), confidence=0.8)
    x = case.rows.blocks[0].args[0]
    f, (_, *positives) = by_hand(case)
    changes = [dr.Hashing(seed=seed).fit(case.ensemble, case.data)(x) - f for seed in range(100)]
    drifts = [max(abs(change[rows].mean()) for rows in positives) for change in changes]
    assert result.drift.fresh_draws == 14
    assert np.quantile(drifts, 0.5) < result.drift.usable_bound < np.quantile(drifts, 0.99)


def test_a_strict_model_that_missed_gets_no_usable_bound(make_case):
    case = make_case(*people(100), "tpr() >= 1", "fpr() <= 0", slopes=SLOPES)
    case.data = replace(case.data, most_draws=4)
    _, result = entry(case, dr.VarBin(strict=True), data=case.data)
    assert result.drift.usable_bound is None
    assert [each.bound for each in result.left_out] == ["usable bound on drift"]
