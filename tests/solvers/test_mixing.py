import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import derand_torch as dr
from derand_torch.fitting.thresholds import search_thresholds
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.cuts import Cuts
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.program import Program


def random_members(seed, groups, members, rows=1500):
    """Labels, and decisions `[rows, members]` of uneven accuracy and bias, with the two constants."""
    random = torch.Generator().manual_seed(seed)
    y, group = torch.randint(2, (rows,), generator=random), torch.arange(rows) % groups
    bias = torch.randn(groups, members, generator=random)[group] / 2
    decisions = (y[:, None] - 0.5 + bias + torch.randn(rows, members, generator=random) > 0).long()
    decisions[:, 0], decisions[:, 1] = 0, 1
    return Labels.of(y, group), decisions


def least_error(labels, decisions, slack):
    """Demographic parity as another program: every group's rate lies in [low, low + slack]."""
    group, members = labels.attributes["group"], decisions.shape[1]
    rates = np.stack([decisions[group == g].double().mean(0) for g in group.unique()])
    ones = np.ones((len(rates), 1))
    return linprog(
        np.r_[(decisions != labels.y[:, None]).double().mean(0), 0],
        A_ub=np.block([[rates, -ones], [-rates, ones]]),
        b_ub=np.r_[np.full(len(rates), slack), np.zeros(len(rates))],
        A_eq=[np.r_[np.ones(members), 0]],
        b_eq=[1],
    ).fun


def solve(problem, labels, decisions):
    compiled = CompiledProblem.of(problem, 1, labels)
    terms = compiled.terms(compiled.table(decisions, labels))
    weights = best_mixture(compiled, terms)
    return weights, compiled.figures(weights @ terms), compiled


@pytest.mark.parametrize(("groups", "members"), [(2, 30), (5, 60), (30, 150)])
def test_shrinking_finds_the_optimum_with_few_members(groups, members):
    labels, decisions = random_members(groups, groups, members)
    weights, figures, compiled = solve(dr.Problem(dr.demographic_parity(0.03)), labels, decisions)
    assert figures.violation <= 0
    assert figures.objective == pytest.approx(least_error(labels, decisions, 0.03), abs=2e-5)
    assert (weights > 1e-9).sum() <= min(len(compiled.limits), groups) + 1


PROBLEMS = {
    "two gaps": lambda: dr.Problem(dr.equalized_odds(0.05)),
    "exact parity": lambda: dr.Problem(dr.demographic_parity(0)),
    "a ratio": lambda: dr.Problem(dr.four_fifths(0.9)),
    "a gap in a sum": lambda: dr.Problem(dr.gap(dr.tpr()) + dr.fpr() <= 0.4),
    "a gap as the goal": lambda: dr.Problem(dr.error() <= 0.35, objective=dr.gap(dr.tpr())),
    "a conflict": lambda: dr.Problem(dr.equal_opportunity(0.01), dr.error() <= 0.1),
}


@pytest.mark.parametrize("uneven_room", [False, True])
@pytest.mark.parametrize("groups", [2, 18])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_growing_program_agrees_with_scipy_on_every_pair(name, groups, uneven_room):
    labels, decisions = random_members(3, groups, 40)
    compiled = CompiledProblem.of(PROBLEMS[name](), 1, labels)
    terms = compiled.terms(compiled.table(decisions, labels))
    goal, limits = compiled.goal, compiled.limits
    room = uneven_room * torch.rand(len(limits), generator=torch.Generator().manual_seed(0)).double() / 50
    program = Program(goal, limits, room=room, penalty=10.0)
    for new in terms.split(8):
        program.add(new)
        weights, slack, multipliers = program.solve()
        members = len(weights)
        forms = torch.cat([goal(terms[:members]), limits(terms[:members]) - room], dim=1)
        is_goal = np.arange(forms.shape[1]) < len(goal)
        least = linprog(
            np.r_[np.zeros(members), 1, 10],
            A_ub=np.c_[forms.T, -1.0 * is_goal, -1.0 * ~is_goal],
            b_ub=np.zeros(len(is_goal)),
            A_eq=[np.r_[np.ones(members), 0, 0]],
            b_eq=[1],
            bounds=[(0, None)] * members + [(None, None), (0, None)],
        ).fun
        assert (weights @ forms)[is_goal].max() + 10 * slack == pytest.approx(least, abs=1e-7)
        assert (weights @ forms)[~is_goal].max() <= slack + 1e-8
        assert (forms @ multipliers).min() == pytest.approx(least, abs=1e-7)  # strong duality


def test_exact_parity_counts_as_met():
    _, figures, _ = solve(dr.Problem(dr.equalized_odds(0)), *random_members(0, 3, 40))
    assert figures.violation <= 0
    assert figures.objective < 0.45


def test_a_conflict_is_split_evenly_and_spares_the_other_constraints():
    problem = dr.Problem(dr.positive_rate() >= 0.7, dr.positive_rate() <= 0.5, dr.equal_opportunity(0.01))
    _, figures, _ = solve(problem, *random_members(1, 2, 30))
    assert figures.excess[:2].tolist() == pytest.approx([0.1, 0.1], abs=1e-6)
    assert figures.excess[2] <= 0


def test_a_convex_objective_is_minimised_over_mixtures():
    labels, decisions = random_members(2, 2, 10)
    problem = dr.Problem(dr.error() <= 0.4, objective=dr.gap(dr.tpr()))
    _, figures, _ = solve(problem, labels, decisions)
    assert figures.objective == pytest.approx(0, abs=1e-7)
    assert figures.violation <= 0


def test_cuts_count_the_rows_above_each_edge():
    random = torch.Generator().manual_seed(0)
    scores, cell = torch.randn(300, generator=random).round(decimals=1), torch.arange(300) % 3
    cuts = Cuts(scores, cell[:, None], 3, None)
    assert not torch.isin(cuts.edges, scores.double()).any()
    for edge, accepted in zip(cuts.edges, cuts.accepted, strict=True):
        assert accepted.tolist() == [int((scores[cell == c] > edge).sum()) for c in range(3)]


def test_the_threshold_search_matches_trying_every_pair():
    random = torch.Generator().manual_seed(0)
    group = torch.arange(400) % 2
    scores = (torch.randint(8, (400,), generator=random) + 2 * group).double()
    labels = Labels.of((scores + 3 * torch.randn(400, generator=random) > 5).long(), group)
    compiled = CompiledProblem.of(dr.Problem(dr.demographic_parity(0.01)), 1, labels)
    terms = search_thresholds(compiled, scores, group, 2, labels).terms
    pairs = torch.tensor(list(itertools.product(range(-1, 10), repeat=2))) + 0.5
    every = (scores[:, None] > pairs.T[group]).long()
    found = compiled.figures(best_mixture(compiled, terms) @ terms)
    assert found.objective == pytest.approx(least_error(labels, every, 0.01), abs=2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_many_separate_conflicts_still_give_the_closest_model(seed):
    """No mixture can give all groups these rates, so shrinking gives way on one after another."""
    labels, decisions = random_members(seed, 12, 25)
    wanted = [dr.tpr(group=g) >= 0.9 + g / 200 for g in range(12)] + [
        dr.fpr(group=g) <= 0.1 for g in range(12)
    ]
    _, figures, compiled = solve(dr.Problem(wanted), labels, decisions)
    excess = compiled.excess(compiled.terms(compiled.table(decisions, labels))).T.numpy()
    least = linprog(
        np.r_[np.zeros(25), 1], np.c_[excess, -np.ones(24)], np.zeros(24), [np.r_[np.ones(25), 0]], [1]
    ).fun
    assert 0 < figures.violation == pytest.approx(least, abs=1e-5)
