import re
import warnings

import pytest
import torch
from helpers import people
from scipy import stats

import derand_torch as dr
from derand_torch.guarantees.confidence import tighten
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members

# Two constants, then classifiers from fair to accurate at a range of thresholds.
MEMBERS = [(0, 0, -1.0), (0, 0, 1.0), *((a, 1, b / 4) for a in (0, 0.3, 0.6, 1) for b in range(-8, 5))]


@pytest.fixture(scope="module")
def make(make_case):
    def build(*constraints, groups=2):
        slopes, biases = [[[a, b, 0, 0, 0]] for a, b, _ in MEMBERS], [bias for *_, bias in MEMBERS]
        return make_case(*people(20_000, groups=groups), *constraints, slopes=slopes, biases=biases)

    return build


def terms_on(case, rows):
    return case.compiled.terms(count_members(case.ensemble.members, case.compiled, rows))


def pool_on(case, rows):
    return Pool(case.ensemble.members, terms_on(case, rows), torch.arange(len(MEMBERS)) >= 2)


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("constraint", ["equalized_odds(0.1)", "tpr() >= 0.9", "precision() >= 0.88"])
def test_tightened_ensembles_meet_the_true_constraints(make, constraint):
    case, random, met = make(constraint), torch.Generator().manual_seed(0), []
    truth = terms_on(case, case.rows)
    for _ in range(60):
        train, validation = map(case.take, torch.randint(20_000, (2, 1000), generator=random))
        pool = pool_on(case, train)
        plain = Ensemble.of(pool, best_mixture(case.compiled, pool.terms))
        both = plain, tighten(pool, case.compiled, validation, 0.9)
        met.append([case.compiled.violation(each.expected(truth[each.chosen])) <= 0 for each in both])
    without, tightened = torch.tensor(met).double().mean(0)
    assert without < 0.7
    assert tightened >= 0.9


@pytest.mark.parametrize("constraint", ["equalized_odds(0.1)", "precision() >= 0.88", "fscore() >= 0.8"])
def test_the_margins_are_the_test_that_the_ensemble_passes(make, constraint):
    case = make(constraint)
    validation, compiled = case.take(slice(8000, None)), case.compiled
    with warnings.catch_warnings(action="error"):
        ensemble = tighten(pool_on(case, case.take(slice(8000))), compiled, validation, 0.9)
    excess = compiled.excess(ensemble.expected(terms_on(case, validation)[ensemble.chosen]))
    assert ensemble.margins.shape == (len(compiled.limits),)
    assert (ensemble.margins[compiled.stated] > 0.003).all()
    assert (excess + ensemble.margins).max() <= 0
    assert compiled.violation(ensemble.training_terms()) <= 0


def test_a_single_members_margin_is_the_normal_approximations(make_case):
    x, y, group = people(40_000)
    case = make_case(x, y, group, "demographic_parity(0.9)", slopes=[[[1, 1, 0, 0, 0]]])
    pool = Pool(case.ensemble.members, terms_on(case, case.rows), torch.ones(1, dtype=torch.bool))
    decided = (x[:, 0] + x[:, 1] > 0).double()
    error = sum(decided[group == g].var() / (group == g).sum() for g in (0, 1)).sqrt().item()
    margins = tighten(pool, case.compiled, case.rows, 0.9).margins.tolist()
    assert margins == pytest.approx([stats.norm.isf(0.1 / 2) * error] * 2, rel=0.03)


def test_small_groups_are_told_how_many_rows_it_takes(make):
    case = make("equal_opportunity(0.05)", groups=3)
    pool = pool_on(case, case.rows)
    with pytest.warns(dr.DerandWarning, match="400 validation rows are too few") as caught:
        tighten(pool, case.compiled, case.take(slice(400)), 0.9)
    needed = int(re.search(r"roughly ([\d,]+)", str(caught[0].message))[1].replace(",", ""))
    with warnings.catch_warnings(action="error"):
        enough = tighten(pool, case.compiled, case.take(torch.arange(needed) % 20_000), 0.9)
    assert 0.015 < enough.margins.max() < 0.035  # about half of the slack


def test_margins_that_cannot_be_had_give_way_before_the_training_constraints(make):
    case = make("tpr() >= 0.8", "fpr() <= 0.2")
    with pytest.warns(dr.DerandWarning, match="only the closest model"):
        ensemble = tighten(pool_on(case, case.rows), case.compiled, case.take(slice(100)), 0.99)
    assert case.compiled.violation(ensemble.training_terms()) <= 0


def test_a_slack_of_zero_is_beyond_any_number_of_rows(make):
    case = make("demographic_parity(0)")
    with pytest.warns(dr.DerandWarning, match="No number of rows"):
        tighten(pool_on(case, case.rows), case.compiled, case.take(slice(500)), 0.9)


def test_mistakes_are_refused(make):
    case, free = make("equal_opportunity(0.1)"), make()
    pool, one_group = pool_on(case, case.rows), case.take(case.rows.labels.attributes["group"] == 0)
    with pytest.raises(dr.DerandError, match="confidence must be"):
        tighten(pool, case.compiled, case.rows, 90)
    with pytest.raises(dr.DerandError, match="validation rows with group=1"):
        tighten(pool, case.compiled, one_group, 0.9)
    with pytest.raises(dr.DerandError, match="has none"):
        tighten(pool_on(free, free.rows), free.compiled, free.rows, 0.9)
