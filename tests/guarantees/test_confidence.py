import re
import warnings
from dataclasses import replace

import pytest
import torch
from helpers import people
from scipy import stats

import derand_torch as dr
from derand_torch.fitting.pipeline import derandomize
from derand_torch.guarantees.confidence import tighten
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members, count_model
from derand_torch.strategies.base import FitData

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


def tightened(case, pool, train, validation, confidence=0.9):
    return tighten(pool, FitData(train, case.compiled, lambda: validation), confidence)


def pool_on(case, rows):
    return Pool(case.ensemble.members, terms_on(case, rows), torch.arange(len(MEMBERS)) >= 2)


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("constraint", ["equalized_odds(0.1)", "tpr() >= 0.9", "precision() >= 0.88"])
def test_tightened_ensembles_meet_the_true_constraints(make, constraint):
    case, random, met = make(constraint), torch.Generator().manual_seed(0), []
    truth = terms_on(case, case.rows)
    for _ in range(25):
        train, validation = map(case.take, torch.randint(20_000, (2, 1000), generator=random))
        pool = pool_on(case, train)
        plain = Ensemble.of(pool, best_mixture(case.compiled, pool.terms))
        both = plain, tightened(case, pool, train, validation)
        met.append([case.compiled.violation(each.expected(truth[each.chosen])) <= 0 for each in both])
    without, with_margins = torch.tensor(met).double().mean(0)
    assert without < 0.7
    assert with_margins > 0.8  # two standard errors below the confidence


@pytest.mark.parametrize("constraint", ["equalized_odds(0.1)", "precision() >= 0.88", "fscore() >= 0.8"])
@pytest.mark.parametrize("strategy", [dr.Auto(), dr.VarBin(strict=True)], ids=lambda each: each.name)
def test_the_deterministic_model_itself_keeps_the_margins(make, constraint, strategy):
    case = make(constraint)
    compiled, train = case.compiled, case.take(slice(8000))
    data = FitData(train, compiled, lambda: case.take(slice(8000, None)))
    with warnings.catch_warnings(action="error"):
        ensemble = tighten(pool_on(case, train), data, 0.9)
    (model,) = derandomize(ensemble, data, {"model": strategy}).values()
    on_all, on_train = (compiled.terms(count_model(model, compiled, rows)) for rows in (case.rows, train))
    assert (ensemble.margins.sizes > 0.002).all()
    assert (compiled.excess(on_all)[compiled.stated] + ensemble.margins.sizes).max() <= 1e-8
    assert compiled.violation(on_train) <= 0


@pytest.mark.parametrize("copies", [1, 4])
def test_a_lone_margin_is_the_normal_approximations_and_copies_of_a_key_add_nothing(make_case, copies):
    x, y, group = people(10_000)
    case = make_case(x, y, group, "demographic_parity(0.9)", slopes=[[[1, 1, 0, 0, 0]]])
    halves = [torch.arange(start, start + 5000).repeat(copies) for start in (0, 5000)]
    train, validation = (
        replace(case.take(rows), labels=replace(case.take(rows).labels, key=rows)) for rows in halves
    )
    pool = Pool.of(case.ensemble.members, terms_on(case, train))
    decided = (x[:, 0] + x[:, 1] > 0).double()
    error = sum(decided[group == g].var() / (group == g).sum() for g in (0, 1)).sqrt().item()
    margins = tightened(case, pool, train, validation).margins.sizes.tolist()
    assert margins == pytest.approx([stats.norm.isf(0.1) * error] * 2, rel=0.08)


def test_the_advice_for_too_few_rows_works(make):
    def attempt(slack, rows):
        case = make(f"equal_opportunity({slack})", groups=3)
        train, validation = case.take(slice(0, rows, 2)), case.take(slice(1, rows, 2))
        tightened(case, pool_on(case, train), train, validation)

    with pytest.warns(dr.DerandWarning, match="1,000 rows are too few") as caught:
        attempt(0.05, 1000)
    looser, needed = re.search(r"by ([\d.]+), .* roughly ([\d,]+)", str(caught[0].message)).groups()
    with warnings.catch_warnings(action="error"):
        attempt(0.05 + float(looser), 1000)
        attempt(0.05, int(needed.replace(",", "")))


def test_margins_that_cannot_be_had_give_way_before_the_training_constraints(make):
    case = make("tpr() >= 0.8", "fpr() <= 0.2")
    train = case.take(slice(300))
    with pytest.warns(dr.DerandWarning, match="the closest model"):
        ensemble = tightened(case, pool_on(case, train), train, case.take(slice(300, 400)), 0.999)
    assert case.compiled.violation(ensemble.training_terms()) <= 0


def test_mistakes_are_refused(make):
    case, free = make("equal_opportunity(0.1)"), make()
    few, one_group = case.take(slice(90)), case.take(case.rows.labels.attributes["group"] == 0)
    with pytest.raises(dr.DerandError, match="confidence must be"):
        tightened(case, pool_on(case, few), few, few, 90)
    with pytest.raises(dr.DerandError, match="validation rows with group=1"):
        tightened(case, pool_on(case, few), few, one_group)
    with pytest.raises(dr.DerandError, match="has none"):
        tightened(free, pool_on(free, few), few, few)


@pytest.mark.parametrize("constraint", ["gap(precision()) <= 0.1", "precision() >= 0.9"])
def test_boosted_members_are_searched_for_the_margins(constraint):
    x, y, group = (each.numpy() for each in people(23_000))
    free = dr.Classifier(constraints=[]).fit(x[:3000], y[:3000]).score(x[3000:], y[3000:])
    with warnings.catch_warnings(action="error", category=dr.DerandWarning):
        model = dr.Classifier(constraints=constraint, confidence=0.9).fit(x[:3000], y[:3000], group[:3000])
    assert model.score(x[3000:], y[3000:]) > free - 0.1  # a constant loses 0.3
    assert dr.certify(model, x[3000:], y[3000:], group[3000:]).verdict == "holds"
