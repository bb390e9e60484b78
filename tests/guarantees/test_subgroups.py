import numpy as np
import pytest
from scipy import stats

from derand_torch.errors import DerandError
from derand_torch.guarantees.subgroups import Metric, Partition, difference_p_values, search


def table(random, rows, columns=6):
    """Columns that mostly repeat one another, so that their subgroups' tests are dependent."""
    common = random.integers(4, size=rows)
    codes = np.where(random.random((columns, rows)) < 0.7, common, random.integers(4, size=(columns, rows)))
    partitions = [
        Partition(each, [f"{c}={v}" for v in range(4)]) for c, each in zip("abcdef", codes, strict=False)
    ]
    return partitions, Partition(random.integers(2, size=rows), ["x", "y"])


def errors(random, chance):
    return [Metric("error", random.random(len(chance)) < chance, np.ones(len(chance), bool))]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("tolerance", [0.0, 0.1])
def test_p_values_are_valid_at_every_null_by_enumeration(tolerance, exact):
    a, b = (grid.ravel().astype(float) for grid in np.meshgrid(np.arange(26), np.arange(61)))
    p_values = difference_p_values((a, np.full(len(a), 25)), (b, np.full(len(b), 60)), tolerance, exact)
    lower = np.linspace(0, 1 - tolerance, 40)[:, None]
    for first, second in ((lower + tolerance, lower), (lower, lower + tolerance)):
        probabilities = stats.binom.pmf(a, 25, first) * stats.binom.pmf(b, 60, second)
        assert all(0 < (probabilities @ (p_values <= level)).max() <= level for level in (0.001, 0.05, 0.3))


def test_p_values_equal_fishers_rule_at_the_worst_null():
    t = np.linspace(0, 0.95, 100_001)
    product = (stats.binom.sf(39, 100, t + 0.05) * stats.binom.cdf(900, 5000, t)).max()
    hits, rows = np.array([40.0, 900, 9e5]), np.array([100, 5000, 10**6])
    rest = np.array([900.0, 40, 1e5]), np.array([5000, 100, 10**6])
    expected = 2 * stats.chi2.sf(-2 * np.log(product), 4)
    assert difference_p_values((hits, rows), rest, 0.05, True) == pytest.approx(
        [expected, expected, 0], rel=1e-4
    )


def test_a_planted_subgroup_comes_first():
    random = np.random.default_rng(0)
    columns, groups = table(random, 6000)
    planted = (columns[2].codes == 1) & (groups.codes == 0)
    (metric,) = metrics = errors(random, np.where(planted, 0.4, 0.1))
    worst = search(columns, groups, metrics).findings[0]
    assert (worst.subgroup, worst.rows) == ("c=1 and x", planted.sum())
    assert (worst.value, worst.rest) == pytest.approx(
        (metric.loss[planted].mean(), metric.loss[~planted].mean())
    )
    assert not search(columns, groups, metrics, tolerance=0.35).findings


@pytest.mark.parametrize("planted", [0.0, 0.2])
def test_false_discoveries_stay_under_delta_among_dependent_nulls(planted):
    random = np.random.default_rng(0)
    (columns, groups), shares, uncorrected, found = table(random, 1500), [], [], 0
    chance = 0.3 + planted * ((columns[0].codes == 0) & (groups.codes == 0))
    rows = dict(zip(groups.names, (groups.codes == 0, groups.codes == 1), strict=True))
    for column in columns:
        for code, name in enumerate(column.names):
            rows |= {name: (own := column.codes == code)} | {f"{name} and {g}": own & rows[g] for g in "xy"}
    tolerance = planted / 4
    null = {n for n, r in rows.items() if abs(chance[r].mean() - chance[~r].mean()) <= tolerance + 1e-12}
    masks = np.array(list(rows.values()))
    for _ in range(60):
        (metric,) = metrics = errors(random, chance)
        findings = search(columns, groups, metrics, tolerance=tolerance, confidence=0.9).findings
        shares.append(sum(each.subgroup in null for each in findings) / max(1, len(findings)))
        found += bool(findings)
        samples = [(each @ metric.loss.astype(float), each.sum(1)) for each in (masks, ~masks)]
        uncorrected.append((difference_p_values(*samples, tolerance, True) <= 0.1).any())
    assert np.mean(shares) <= 0.1
    assert len(null) > 50
    assert found > 10 if planted else np.mean(uncorrected) > 0.3


def test_a_prior_lends_power_to_its_column():
    columns, groups = table(np.random.default_rng(0), 3000)
    loss = np.arange(3000) % 100 < np.where(columns[0].codes == 0, 21, 10)
    metrics = [Metric("error", loss, np.ones(3000, bool))]

    def adjusted(prior):
        first = Partition(columns[0].codes, columns[0].names, prior)
        findings = search([first, *columns[1:]], groups, metrics, tolerance=0.02, confidence=0.5).findings
        return next(each.adjusted_p for each in findings if each.subgroup == "a=0")

    assert adjusted(20) < adjusted(1) / 3


def test_repeated_small_and_uncounted_rows_are_not_tested():
    codes = np.repeat([0, 1, 2, -1], [100, 100, 5, 95])
    columns = [Partition(codes, ["a", "b", "tiny"]), Partition(codes, ["c", "d", "e"])]
    metrics = [Metric("all", codes == 0, codes > -2), Metric("some", codes == 0, codes != 1)]
    found = search(columns, Partition(codes, ["f", "g", "h"]), metrics)
    assert (found.subgroups, found.tests) == (2, 3)
    assert [(each.subgroup, each.metric) for each in found.findings] == [
        ("a", "all"),
        ("a", "some"),
        ("b", "all"),
    ]
    assert search([], None, metrics).tests == 0


@pytest.mark.parametrize(
    "settings", [{"tolerance": -0.1}, {"tolerance": 5}, {"min_rows": 0}, {"confidence": 1}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(DerandError):
        search([], None, [], **settings)
