import itertools

import pytest
import torch
from helpers import people
from sklearn.neighbors import NearestNeighbors
from torch import nn

import derand_torch as dr
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import Grid, ProjectedBatch
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.cancelling import cancelling_choices
from derand_torch.strategies.clustering import CLUSTERINGS, Space, _widest_cuts, fit_clusters
from derand_torch.strategies.orderliness import Neighbours
from derand_torch.strategies.repair import repaired

X, Y, GROUP = people(4000)
WEIGHTS = torch.tensor([0.4, 0.35, 0.25])


def linear(*weights, bias=0.0):
    layer = nn.Linear(5, 1).requires_grad_(False)
    layer.weight[0], layer.bias[0] = torch.tensor([*weights, 0, 0, 0, 0][:5]), bias
    return layer


MEMBERS = [linear(1.0, 1.0, bias=-0.6), linear(-0.6, 1.0, bias=0.4), linear(0.3, 1.0, bias=-1.2)]
VOTES = torch.cat([member(X) > 0 for member in MEMBERS], dim=1).double()
F = VOTES @ WEIGHTS.double()


def build(strategy, problem=None, members=MEMBERS, weights=WEIGHTS):
    problem = problem or dr.Problem(dr.equalized_odds(1))
    return dr.Derandomize(strategy).fit(members, weights, X, Y, GROUP, problem=problem)[strategy.name]


def rates(decisions):
    return torch.stack([decisions.double()[(g == GROUP) & (y == Y)].mean() for y in (0, 1) for g in (0, 1)])


def drift(decisions):
    return (rates(decisions) - rates(F)).abs().max().item()


def test_threshold_is_the_weighted_majority():
    assert torch.equal(build(dr.Threshold())(X), (F > 0.5).long())


def test_threshold_averages_regression_members():
    model = dr.Derandomize(dr.Threshold()).fit(
        MEMBERS, WEIGHTS, X, problem=dr.Problem(objective="squared_error()")
    )
    mean = torch.cat([member(X) for member in MEMBERS], dim=1) @ WEIGHTS
    assert torch.allclose(model["threshold"](X), mean, atol=1e-4)


@pytest.mark.parametrize(
    "strategy", [dr.Hashing(), dr.VarBin(), dr.LSH(), dr.Balanced()], ids=lambda s: s.name
)
def test_the_explained_member_made_the_decision_and_rates_beat_the_vote(strategy):
    decision, member, _, probability = build(strategy).explain(X)
    assert torch.equal(decision.double(), VOTES[torch.arange(len(X)), member])
    assert torch.allclose(probability, F)
    assert drift(decision) < drift(F > 0.5) / 2


def test_draw_picks_members_by_weight():
    drawn = [build(dr.Draw(seed=seed))(X).double() for seed in range(150)]
    shares = [sum(torch.equal(each, votes) for each in drawn) / 150 for votes in VOTES.T]
    assert shares == pytest.approx(WEIGHTS.tolist(), abs=0.1)
    assert sum(shares) == pytest.approx(1)


def test_balanced_drifts_far_less_than_a_coin_and_is_more_orderly():
    random = torch.Generator().manual_seed(0)
    coin = sum(drift(torch.rand(len(X), generator=random) < F) for _ in range(30)) / 30
    balanced = build(dr.Balanced())
    assert drift(balanced(X)) < coin / 4
    neighbours = Neighbours(Rows([Inputs((X,))], Labels.of(Y)), 5)
    assert (
        neighbours.orderliness(balanced).same_member
        > 1.8 * neighbours.orderliness(build(dr.Hashing())).same_member
    )


def test_orderliness_equals_a_nearest_neighbour_search_that_skips_copies():
    model, distinct = build(dr.LSH(clusters=16)), X[:700]
    decision, member, *_ = model.explain(distinct)
    nearest = NearestNeighbors(n_neighbors=1).fit(distinct).kneighbors(return_distance=False)[:, 0]
    twice = distinct.repeat(2, 1)
    found = Neighbours(Rows([Inputs((twice,))], Labels.of(torch.zeros(1400))), 5).orderliness(model)
    assert found == pytest.approx(
        [(each == each[nearest]).double().mean().item() for each in (member, decision)]
    )
    assert found.same_member < 1


def test_the_beam_search_matches_brute_force():
    random = torch.Generator().manual_seed(0)
    effects = torch.randn(9, 3, 2, generator=random).double()
    every = torch.tensor(list(itertools.product(range(3), repeat=9)))
    energies = effects[torch.arange(9), every].sum(1).square().sum(1)
    assert torch.equal(cancelling_choices(effects)[0], every[energies.argmin()])


def gaps(decisions):
    return rates(decisions).view(2, 2).diff().abs().max().item()


def test_repair_moves_clusters_until_the_constraints_hold():
    rows = Rows([Inputs((X,))], Labels.of(Y, GROUP))
    compiled = CompiledProblem.of(dr.Problem(dr.equalized_odds(gaps(F))), 1, rows.labels)
    votes, cluster = (
        torch.stack([member(X)[:, 0] > 0 for member in MEMBERS], 1).long(),
        torch.arange(len(X)) % 40,
    )
    tables = torch.stack([compiled.table(votes[cluster == c], rows.labels[cluster == c]) for c in range(40)])
    terms, start = (
        compiled.terms(tables, whole=compiled.row_counts(rows.labels)),
        torch.zeros(40, dtype=torch.long),
    )
    before, after = (
        gaps(votes.gather(1, choice[cluster, None])[:, 0].double())
        for choice in (start, repaired(compiled, terms, start, 0.0))
    )
    assert after <= gaps(F) < before


def test_auto_meets_constraints_that_the_ensemble_only_just_meets():
    slack = gaps(F) + 1e-6
    model = build(dr.Auto(), dr.Problem(dr.equalized_odds(slack)))
    assert gaps(model(X)) <= slack
    assert (model(X) != Y).double().mean() <= (F - Y).abs().mean() + 0.001
    assert model.origin["chose"] in model.origin["note"]


def test_auto_takes_one_snapshot_when_that_is_enough():
    model = build(dr.Auto())
    assert model.origin["chose"] == "one snapshot"
    assert torch.equal(model(X).double(), VOTES[:, (Y[:, None] != VOTES).sum(0).argmin()])


@pytest.mark.parametrize("name", CLUSTERINGS)
@pytest.mark.parametrize("x", [X, torch.ones(50, 5), X[:3]], ids=["varied", "all equal", "three rows"])
def test_clusterings_number_their_clusters_and_use_them(name, x):
    inputs, grid = Inputs((x,)), Grid.fit(x)
    space = Space(grid, Rows([inputs], Labels.of(torch.zeros(len(x)))))
    clusters = fit_clusters(name, space, 16, torch.Generator().manual_seed(0))
    found = clusters(ProjectedBatch(inputs, None, grid, clusters))
    assert 0 <= found.min() <= found.max() < clusters.count <= 16
    assert len(found.unique()) >= (12 if x is X else 1)


def test_no_centre_is_a_training_row():
    x = X[:200]
    space = Space(Grid.fit(x), Rows([Inputs((x,))], Labels.of(torch.zeros(200))))
    clusters = fit_clusters("kmeans", space, 100, torch.Generator().manual_seed(0))
    centres = clusters.centres.weight * clusters.centres.unit[:, None] * space.grid.scale
    assert torch.cdist(centres.float(), x).min() > 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dr.VarBin(clusters=0), "clusters must be a whole number"),
        (lambda: dr.Hashing(keep=2), "keep must be a number above 0"),
        (lambda: build(dr.Balanced(clustering="kmean")), "Did you mean 'kmeans'"),
        (lambda: build(dr.Hashing(seeds=4)), "needs validation rows"),
        (lambda: dr.Derandomize(dr.Balanced()).fit(MEMBERS, WEIGHTS, X), "needs the labels"),
    ],
)
def test_bad_settings_name_the_fix(make, message):
    with pytest.raises(dr.DerandError, match=message):
        make()


def test_each_nodes_cut_leaves_the_least_variance_of_all_its_cuts():
    random = torch.Generator().manual_seed(0)
    node = torch.cat([torch.randint(4, (300,), generator=random), torch.tensor([5, 5, 6])])
    values = torch.randn(303, generator=random, dtype=torch.float64).round(decimals=1) + 100 * node
    values[node == 5] = 7.0
    cuts = _widest_cuts(values, node, 8)
    for each in range(4):
        own = values[node == each]
        distinct = own.unique()

        def left(cut, own=own):
            return sum((side - side.mean()).square().sum() for side in (own[own < cut], own[own > cut]))

        assert cuts[each] == min((distinct[1:] + distinct[:-1]) / 2, key=left)
    assert (values < cuts[node])[node > 4].all()
