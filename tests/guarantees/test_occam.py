import math

import numpy as np
import pytest
from scipy import integrate, stats

from derand_torch.errors import DerandError
from derand_torch.guarantees.occam import hammer, power, razor, risk, step_up, subset
from derand_torch.guarantees.selection import price
from derand_torch.guarantees.tails import clopper_pearson, hoeffding, log_tail

DELTA = 0.1


@pytest.mark.parametrize(("hits", "rows"), [(0, 7), (7, 7), (3, 10), (410, 5000)])
def test_clopper_pearson_equals_scipy(hits, rows):
    expected = stats.binomtest(hits, rows).proportion_ci(0.93, "exact")
    assert clopper_pearson(hits, rows, 0.07) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize("interval", [clopper_pearson, hoeffding])
@pytest.mark.parametrize("rows", [1, 12, 300])
def test_each_end_misses_at_most_half_the_level(interval, rows):
    hits, truth = np.arange(rows + 1), np.linspace(0.001, 0.999, 499)[:, None]
    low, high = interval(hits, rows, DELTA)
    chances = stats.binom.pmf(hits, rows, truth)
    assert (chances * (low > truth)).sum(1).max() <= DELTA / 2
    assert (chances * (high < truth)).sum(1).max() <= DELTA / 2


@pytest.mark.parametrize("interval", [clopper_pearson, hoeffding])
def test_no_rows_say_nothing(interval):
    assert interval(0.0, 0.0, DELTA) == (0, 1)


def test_hoeffding_covers_fractional_losses():
    totals = np.random.default_rng(0).beta(0.1, 0.4, (5000, 40)).sum(1)
    low, high = hoeffding(totals, 40, DELTA)
    assert 0 < ((low > 0.2) | (high < 0.2)).mean() <= DELTA


def test_tails_equal_scipy_and_hoeffding_bounds_them():
    hits, rows, mean = np.arange(41.0), np.full(41, 40), np.full(41, 0.3)
    exact = log_tail(hits, rows, mean, exact=True)
    assert exact == pytest.approx(stats.binom.logsf(hits - 1, 40, 0.3))
    assert (log_tail(hits, rows, mean, exact=False) >= exact - 1e-9).all()


@pytest.mark.parametrize("alpha", [0.5, 1, 4])
def test_the_power_shape_is_the_integral_of_its_prior(alpha):
    for u in (0.05, 0.6, 1, 3):
        expected = integrate.quad(lambda x: x * x ** ((1 - alpha) / alpha) / alpha, 0, min(u, 1))[0]
        assert power(alpha)(u) == pytest.approx(expected)


def test_the_power_hammer_meets_the_closed_form_over_hoeffding():
    alpha, density, rows = 2, 30, 10**6
    width = math.sqrt((math.log((alpha + 1) / DELTA) + (1 + 1 / alpha) * math.log(density)) / (2 * rows))
    high = hoeffding(rows / 2, rows, 2 * hammer(DELTA, density, power(alpha)))[1]
    assert high <= 0.5 + width
    assert high - 0.5 == pytest.approx(width, rel=1e-4)


def test_the_hammer_is_the_razor_for_a_single_choice():
    for prior in (1.0, 0.3, 1 / 49):
        assert hammer(DELTA, 1, subset(1), prior) == razor(DELTA, prior) == DELTA * prior
    for seeds in (2, 49, 93):
        paid = price(selection(seeds, kept=1, keep=1e-9), tightened=False, delta=DELTA)
        assert paid.level == pytest.approx(DELTA / seeds) == paid.razor_level


def test_a_set_smaller_than_promised_gets_no_bound():
    assert hammer(DELTA, density=5, shape=subset(0.25)) == 0


def selection(seeds, kept, keep):
    return {"selection": {"candidates": seeds, "kept": kept, "least_share": keep}}


@pytest.fixture(scope="module")
def errors():
    """Sorted error counts of 40 equally good candidates on 500 rows, which selection exploits most."""
    return np.sort(np.random.default_rng(0).binomial(500, 0.3, (20_000, 40)), axis=1)


def too_hopeful(counts, level):
    return (clopper_pearson(counts, 500, 2 * level)[1] < 0.3).mean()


def test_the_razor_covers_the_best_candidate(errors):
    assert DELTA / 2 < too_hopeful(errors[:, 0], razor(DELTA, 1 / 40)) <= DELTA
    assert too_hopeful(errors[:, 0], DELTA) > 0.9


def test_the_razor_covers_any_choice_under_an_uneven_prior(errors):
    priors = 1 / np.arange(1, 41) / (1 / np.arange(1, 41)).sum()
    shuffled = np.random.default_rng(1).permuted(errors[:3000], axis=1)
    highs = clopper_pearson(shuffled, 500, [2 * razor(DELTA, prior) for prior in priors])[1]
    assert DELTA / 2 < (highs.min(1) < 0.3).mean() <= DELTA


def test_seed_selection_needs_its_correction(errors):
    picked = errors[np.arange(len(errors)), np.random.default_rng(1).integers(10, size=len(errors))]
    paid = price(selection(40, kept=10, keep=0.25), tightened=False, delta=DELTA)
    assert paid.level > paid.razor_level
    assert DELTA / 2 < too_hopeful(picked, paid.level) <= DELTA
    assert too_hopeful(picked, DELTA) > 3 * DELTA


@pytest.mark.parametrize("sharpness", [0.1, 1, 30])
def test_the_hammer_covers_a_draw_that_favours_lucky_candidates(errors, sharpness):
    errors = errors[:4000]
    chances = np.exp(-sharpness * (errors - errors[:, :1]))
    chances /= chances.sum(1, keepdims=True)
    drawn = (chances.cumsum(1) < np.random.default_rng(1).random((len(errors), 1))).sum(1)
    counts, chance = (each[np.arange(len(errors)), drawn] for each in (errors, chances))
    general = [price({"draw": {"candidates": 40, "probability": p}}, True, DELTA).level for p in chance]
    assert min(general) >= razor(DELTA, 1 / 40) / 2
    assert too_hopeful(counts, np.array(general)) <= DELTA
    assert too_hopeful(counts, np.array([hammer(DELTA, 40 * p, power(2)) for p in chance])) <= DELTA
    assert too_hopeful(counts, DELTA) > 2 * DELTA


@pytest.mark.parametrize("count", [1, 7, 400])
def test_step_up_equals_benjamini_yekutieli(count):
    p_values = (np.random.default_rng(count).random(count) ** 6).round(4)
    expected = stats.false_discovery_control(p_values, method="by")
    assert step_up(p_values) == pytest.approx(expected)
    assert step_up(p_values, np.full(count, 3.0)) == pytest.approx(expected)


def test_weighted_step_up_rejects_the_largest_self_consistent_set():
    random = np.random.default_rng(0)
    p_values, prior = random.random(30) ** 8, random.dirichlet(np.full(30, 0.3))
    passing = [p_values <= DELTA * prior * k / (1 / np.arange(1, 31)).sum() for k in range(31)]
    expected = passing[max(k for k in range(31) if passing[k].sum() >= k)]
    assert ((step_up(p_values, prior) <= DELTA) == expected).all()
    assert ((step_up(p_values) <= DELTA) != expected).any()


def test_bad_settings_are_refused():
    for confidence in (0, 1, 90, "0.9", math.nan, True):
        with pytest.raises(DerandError, match="confidence"):
            risk(confidence)
    for prior in ([1.0], [1.0, 0.0], [1.0, math.inf]):
        with pytest.raises(DerandError, match="prior"):
            step_up([0.1, 0.2], prior)
