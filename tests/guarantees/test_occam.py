import math

import numpy as np
import pytest
from scipy import integrate, stats

from derand_torch.errors import DerandError
from derand_torch.guarantees.means import Loss, Moments, Share, convolved, melded
from derand_torch.guarantees.occam import hammer, power, price, razor, risk, step_up, subset
from derand_torch.guarantees.subgroups import log_tail

DELTA = 0.1


def share(hits, rows):
    return Share(Moments.of_rows(hits, rows))


def loss(total, rows):
    return Loss(Moments.of_rows(total, rows), bounded=True)


@pytest.mark.parametrize("mean", [share, loss])
@pytest.mark.parametrize("rows", [1, 7, 60])
def test_each_end_misses_at_most_its_level(mean, rows):
    hits, truth = np.arange(rows + 1), np.linspace(0.001, 0.999, 499)[:, None]
    low, high = np.array([(mean(each, rows).least(DELTA), mean(each, rows).most(DELTA)) for each in hits]).T
    probabilities = stats.binom.pmf(hits, rows, truth)
    assert (probabilities * (low > truth)).sum(1).max() <= DELTA
    assert (probabilities * (high < truth)).sum(1).max() <= DELTA


@pytest.mark.parametrize("mean", [share, loss])
def test_no_rows_say_nothing(mean):
    assert (mean(0, 0).least(DELTA), mean(0, 0).most(DELTA)) == (0, 1)


@pytest.mark.parametrize(("first", "second"), [(3, 5), (8, 30)])
def test_a_melded_difference_of_tiny_groups_misses_at_most_its_level(first, second):
    hits = np.indices((first + 1, second + 1)).reshape(2, -1)
    bounds = melded([(share(a, first).reach(1), share(b, second).reach(-1)) for a, b in hits.T], DELTA)
    a, b = np.linspace(0.01, 0.99, 30)[np.indices((30, 30)).reshape(2, -1, 1)]
    probabilities = stats.binom.pmf(hits[0], first, a) * stats.binom.pmf(hits[1], second, b)
    assert DELTA / 3 < (probabilities * (bounds < a - b)).sum(1).max() <= DELTA


def test_betting_gains_from_a_small_variance():
    losses = np.random.default_rng(0).normal(0, 0.15, 1400) ** 2
    bound = Loss(Moments.of(losses, np.ones(1400)), bounded=True).most(DELTA)
    assert 1.645 * stats.sem(losses) < bound - losses.mean() < 0.005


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
    assert math.exp(-2 * rows * width**2) == pytest.approx(hammer(DELTA, density, power(alpha)))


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


def upper_end(counts, level):
    return stats.beta.isf(level, counts + 1, 500 - counts)


def too_hopeful(counts, level):
    return (upper_end(counts, level) < 0.3).mean()


def test_the_razor_covers_the_best_candidate(errors):
    assert DELTA / 2 < too_hopeful(errors[:, 0], razor(DELTA, 1 / 40)) <= DELTA
    assert too_hopeful(errors[:, 0], DELTA) > 0.9


def test_the_razor_covers_any_choice_under_an_uneven_prior(errors):
    priors = 1 / np.arange(1, 41) / (1 / np.arange(1, 41)).sum()
    shuffled = np.random.default_rng(1).permuted(errors[:3000], axis=1)
    highs = upper_end(shuffled, [razor(DELTA, prior) for prior in priors])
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
    probabilities = np.exp(-sharpness * (errors - errors[:, :1]))
    probabilities /= probabilities.sum(1, keepdims=True)
    drawn = (probabilities.cumsum(1) < np.random.default_rng(1).random((len(errors), 1))).sum(1)
    counts, chance = (each[np.arange(len(errors)), drawn] for each in (errors, probabilities))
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


def test_a_sum_of_four_shares_is_bounded_by_the_quantile_of_their_draws():
    parts = [(3, 40, 0.5), (0, 15, 0.5), (70, 90, -0.5), (25, 25, -0.5)]  # hits, rows and weight
    random = np.random.default_rng(0)

    def draws(hits, rows, weight):
        a, b = (hits + 1, rows - hits) if weight > 0 else (hits, rows - hits + 1)
        return weight * random.beta(a, b, 200_000)

    expected = np.quantile(sum(draws(*part) for part in parts), 0.95)
    bound = convolved([share(hits, rows).reach(weight) for hits, rows, weight in parts], 0.05)
    assert expected - 0.001 < bound < expected + 0.003
