import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import people
from scipy import optimize, stats

import derand_torch as dr
from derand_torch.errors import DerandError
from derand_torch.guarantees.certificate import certify_with_drift
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.verdicts import assess
from derand_torch.solvers.ensemble import Margins
from derand_torch.solvers.rows import Rows

SLOPES = [[[1, 1, 0, 0, 0]], [[0, 1, 0, 0, 0]]]


def certified(case, strategy=None, rows=None, **settings):
    model = (strategy or dr.Threshold()).fit(case.ensemble, case.data)
    certificate = certify_with_drift(case.compiled, {"it": model}, rows or case.rows, **settings)
    assert json.loads(json.dumps(certificate.to_json(), allow_nan=False))["format"] == 1
    return certificate, certificate.strategies["it"], model


def exact(hits, level):
    return stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - level, "exact")


def melded(first, second, level):
    """The upper bound on the difference of two shares, by SciPy's own integration."""
    upper = stats.beta(int(first.sum()) + 1, int((1 - first).sum()))
    lower = stats.beta(int(second.sum()), int((1 - second).sum()) + 1)
    nodes = lower.ppf((np.arange(4000) + 0.5) / 4000)
    return optimize.brentq(lambda bound: upper.sf(bound + nodes).mean() - level, -1, 1)


def test_adult_gaps_are_melded_and_proven_within_five_points_of_their_value(make_case, adult):
    train, test = adult.splits["train"], adult.splits["test"]
    slope = torch.linalg.lstsq(
        train.x.double(), train.labels.y.double()[:, None] - 0.5, driver="gelsd"
    ).solution.T
    group = test.labels.attributes["group"]
    case = make_case(test.x, test.labels.y, group, dr.equalized_odds(0.02), slopes=slope[None])
    _, entry, model = certified(case)
    decided = model(test.x)
    for check, label in zip(entry.constraints, (1, 0), strict=True):
        parts = [decided[(test.labels.y == label) & (group == g)] for g in (0, 1)]
        proven, high = (max(melded(*parts, level), melded(*parts[::-1], level)) for level in (0.05, 0.0125))
        low = -min(melded(*parts, 0.00625), melded(*parts[::-1], 0.00625))
        assert (check.proven, check.low, check.high) == pytest.approx((proven, max(0, low), high), abs=2e-5)
        assert check.value == pytest.approx(abs(parts[0].double().mean() - parts[1].double().mean()))
        assert check.proven <= check.value + 0.05
        assert check.rows == min(map(len, parts))
    assert (entry.objective.low, entry.objective.high) == pytest.approx(exact(decided != test.labels.y, 0.05))


@pytest.mark.parametrize(
    ("constraints", "objective", "outputs"),
    [
        (["gap(tpr()) <= 0.1", "gap(fpr()) <= 0.1", "four_fifths()"], None, 1),
        (["tpr() >= 0.5"], "maximize tpr() - 2 * fpr()", 1),
        (["precision() >= 0.5"], "minimize gap(error())", 1),
        (["fscore() >= 0.5"], None, 1),
        (["fscore(2) >= 0.5"], None, 1),
        (["tpr(head=0) >= tpr(head=1, group=1)"], "tpr(head=1)", 2),
        ([], "gmean()", 3),
        (["abs(share(0, 0.5, group=1) - share(0, 0.5)) <= 0.1", "squared_error() <= 0.3"], None, 1),
    ],
)
def test_intervals_miss_the_population_no_more_often_than_delta(make_case, constraints, objective, outputs):
    x, y, group = people(3000, groups=3)
    slopes = torch.eye(5)[None, :outputs]
    case = make_case(
        x, y + (x[:, 2] > 0.5) * (outputs == 3), group, constraints, slopes=slopes, objective=objective
    )
    _, truth, model = certified(case)
    decided, random, misses = model(x), torch.Generator().manual_seed(0), []
    for chosen in torch.randint(3000, (40, 300), generator=random):
        found = assess(Measured(case.compiled, decided[chosen], case.rows.labels[chosen]), 0.7, 0.3)
        pairs = zip([found.objective, *found.constraints], [truth.objective, *truth.constraints], strict=True)
        missed = [not interval.low <= true.value <= interval.high for interval, true in pairs]
        misses.append([missed[0], any(missed[1:])])
    assert np.sum(misses, axis=0).max() <= stats.binom.ppf(0.99, 40, 0.3)  # δ, up to the simulation's noise
    assert all(each.high - each.low < 0.25 for each in [truth.objective, *truth.constraints])


def test_holds_turns_at_the_one_sided_bound_and_fails_at_the_corrected_one(make_case):
    x, y, group = people()
    hits = (x[:, 0] + x[:, 1] > 0)[y == 1]
    alone = exact(hits, 0.1)
    together = exact(hits, 0.05 / 4)
    expected = ["holds", "not enough data", "not enough data", "fails"]
    for compare, proven, refuted, step in (
        (dr.tpr().__ge__, alone.low, together.high, 1e-6),
        (dr.tpr().__le__, alone.high, together.low, -1e-6),
    ):
        limits = [proven - step, proven + step, refuted - step, refuted + step]
        certificate, entry, _ = certified(make_case(x, y, group, map(compare, limits), slopes=SLOPES[:1]))
        assert [check.verdict for check in entry.constraints] == expected
        assert [check.limit for check in entry.constraints] == limits
        check = entry.constraints[0]
        assert (check.proven, check.low, check.high) == pytest.approx((proven, *together))
        assert certificate.verdict("it") == "fails"
        for count in (1, 2):
            case = make_case(x, y, group, map(compare, limits[:count]), slopes=SLOPES[:1])
            assert certified(case)[0].verdict("it") == expected[count - 1]


def test_the_words_round_outwards(make_case):
    (check,) = certified(make_case(*people(), "tpr() >= 0.5", slopes=SLOPES))[1].constraints
    assert replace(check, proven=0.80799).proof == "at least 0.807, with 95% confidence"
    assert replace(check, proven=0.07001, relation="<=").proof == "at most 0.0701, with 95% confidence"
    assert replace(check, proven=0.07, relation="<=").proven_limit == "at most 0.07"
    assert replace(check, proven=None, rows=0).proof == "not proven, as a rate has no rows"


def test_f1_and_precision_match_their_binomial_shares(make_case):
    x, y, group = people()
    _, entry, model = certified(
        make_case(x, y, group, "fscore() >= 0.5", "precision() >= 0.5", slopes=SLOPES[:1])
    )
    accepted, positive = model(x) == 1, y == 1
    shares = np.array(exact((accepted & positive)[accepted | positive], 0.025))
    f1, precision = entry.constraints
    assert (f1.low, f1.high) == pytest.approx(2 * shares / (1 + shares))
    assert (precision.low, precision.high) == pytest.approx(exact(positive[accepted], 0.025))
    assert (f1.rows, precision.rows) == (positive.sum(), accepted.sum())


def test_the_rows_needed_are_about_what_a_verdict_takes(make_case):
    x, y, group = people(500)
    recall = (x[:, 0] + x[:, 1] > 0)[y == 1].double().mean().item()
    case = make_case(x, y, group, dr.tpr() >= recall - 0.005, slopes=SLOPES[:1])
    copies = certified(case)[1].constraints[0].rows_needed // 500
    for factor, verdict in ((0.4, "not enough data"), (1.2, "holds")):
        more = case.take(torch.arange(500).repeat(round(copies * factor)))
        assert certified(case, rows=more)[0].verdict("it") == verdict


def test_a_group_without_rows_prevents_holds_but_not_fails(make_case):
    x, y, group = people(6000, groups=3)
    case = make_case(
        x, y, group, "gap(tpr()) <= 0.99", "gap(fpr()) <= 0.01", "tpr(group=1) >= 0.1", slopes=SLOPES[:1]
    )
    _, entry, _ = certified(case, rows=case.take(group != 1), ensemble=case.ensemble)
    assert [check.verdict for check in entry.constraints] == ["not enough data", "fails", "not enough data"]
    assert [check.proven for check in entry.constraints] == [None] * 3
    absent = entry.constraints[2]
    assert (absent.value, absent.low, absent.high, absent.rows) == pytest.approx((None, 0, 1, 0))
    assert [rate.where for rate in entry.rates if rate.value is None] == [{"group": 1}] * 2


def test_unbounded_squared_error_gets_no_upper_end(make_case):
    x, _, group = people()
    case = make_case(x, 5 * x[:, 0], group, "squared_error() <= 100", slopes=SLOPES)
    certificate, entry, _ = certified(case, dr.VarBin(), ensemble=case.ensemble)
    assert (entry.objective.high, entry.verdict, certificate.clusters) == (None, "not enough data", None)
    assert "upper end of squared_error()" in [each.bound for each in certificate.left_out]


def test_weights_do_not_pass_for_rows(make_case):
    case = make_case(*people(), "tpr() >= 0.5", slopes=SLOPES)
    weighted = Rows(case.rows.blocks, replace(case.rows.labels, weight=torch.full((2000,), 50.0).double()))
    (plain,), (scaled,) = (certified(case, rows=rows)[1].constraints for rows in (case.rows, weighted))
    assert (scaled.low, scaled.high, scaled.rows) == pytest.approx((plain.low, plain.high, plain.rows))


def test_the_hammer_bounds_selected_seeds_and_draws_on_the_validation_rows(make_case):
    x, y, group = people()
    case = make_case(x, y, group, "tpr() >= 0.8", slopes=SLOPES)
    validation = case.take(slice(700))
    case.data = replace(case.data, get_validation=lambda: validation)
    for strategy, level in ((dr.Hashing(seeds=20, keep=0.2), 0.01), (dr.Draw(), 0.05)):
        _, entry, model = certified(case, strategy, ensemble=case.ensemble, validation=validation)
        (check,) = entry.hammer.constraints
        assert (check.low, check.high) == pytest.approx(exact(model(x[:700])[y[:700] == 1], level))
        assert entry.hammer.rows == 700
    assert certified(case, dr.Hashing(), ensemble=case.ensemble, validation=validation)[1].hammer is None

    tightened = replace(case.ensemble, margins=Margins(case.rows, False, torch.zeros(1), torch.zeros(0)))
    for ensemble, reason in ((tightened, "depend on them"), (None, "needs the ensemble")):
        entry = certified(case, dr.Hashing(seeds=4), ensemble=ensemble, validation=validation)[1]
        assert entry.hammer is None
        assert reason in entry.left_out[-1].reason
    assert certified(case, dr.Draw(), ensemble=tightened, validation=validation)[1].hammer.price.level < 0.05


@pytest.mark.parametrize("constraint", ["gap(tpr()) <= 0.1", "fscore(2) >= 0.5", "squared_error() <= 0.2"])
def test_copies_under_one_key_prove_no_more_than_one_row(make_case, constraint):
    case = make_case(*people(300), constraint, slopes=SLOPES[:1])
    key = torch.arange(300).repeat(7)
    copies = case.take(key)
    keyed = Rows(copies.blocks, replace(copies.labels, key=key))
    (plain,), (repeated,) = (certified(case, rows=rows)[1].constraints for rows in (case.rows, keyed))
    assert (repeated.proven, repeated.low, repeated.rows) == pytest.approx(
        (plain.proven, plain.low, plain.rows)
    )


def test_rates_that_share_rows_or_keys_are_not_melded(make_case):
    x, y, group = people(600)
    case = make_case(x, y, group, "tpr(group=1) <= tpr()", "tpr(group=1) <= tpr(group=0)", slopes=SLOPES[:1])
    accepted = (x[:, 0] + x[:, 1] > 0).long()
    first, second = (accepted[(y == 1) & (group == g)] for g in (1, 0))
    nested, apart = certified(case)[1].constraints
    assert nested.proven == pytest.approx(exact(first, 0.05).high - exact(accepted[y == 1], 0.05).low)
    assert apart.proven == pytest.approx(melded(first, second, 0.05), abs=2e-5)

    key = torch.arange(600)
    key[((y == 1) & (group == 0)).nonzero()[0]] = ((y == 1) & (group == 1)).nonzero()[0]
    shared = certified(case, rows=Rows(case.rows.blocks, replace(case.rows.labels, key=key)))[1].constraints[
        1
    ]
    assert shared.proven == pytest.approx(exact(first, 0.05).high - exact(second, 0.05).low)


def test_a_hundred_groups(make_case):
    case = make_case(*people(20_000, groups=100), dr.equalized_odds(0.05), slopes=SLOPES)
    _, entry, _ = certified(case, dr.VarBin(), ensemble=case.ensemble)
    recalls = [rate for rate in entry.rates if rate.rate == "tpr"]
    assert len(recalls) == 100
    check = entry.constraints[0]
    assert check.value < check.proven < max(a.high - b.low for a in recalls for b in recalls if a != b)


@pytest.mark.parametrize("settings", [{"confidence": 95}, {"tolerance": 0}])
def test_bad_settings_are_refused(make_case, settings):
    with pytest.raises(DerandError, match=next(iter(settings))):
        certified(make_case(*people(50), slopes=SLOPES), **settings)
