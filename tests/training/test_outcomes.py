"""What training achieves, and what it says where it cannot."""

import pytest
import torch
from helpers import fit, people, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training.users import GROUP, Scorer, X, Y, chance, reported, spread, votes

import derand_torch as dr
from derand_torch.solvers import column_generation, proxy

SOLVERS = pytest.mark.parametrize("solver", ["lp", "proxy"])


def _fit(*constraints, batch=(X, Y, GROUP), outputs=1, solver=None, steps=60, **settings):
    module = Scorer(nn.Linear(5, outputs), dr.Problem(*constraints, **settings))
    return fit(module, batch, steps=steps, lagrangian=dr.Lagrangian(solver, every=4))[0]


def _multipliers_steer_the_model(solver):
    """Mixing an unconstrained model with a constant is fair too, but has a far higher error."""
    figures = reported(_fit(dr.demographic_parity(0.03), solver=solver, steps=120))
    return figures.violation <= 0 and figures.objective < 0.35


@SOLVERS
def test_multipliers_steer_the_model(solver):
    assert _multipliers_steer_the_model(solver)


@pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")
@SOLVERS
def test_that_check_fails_if_the_multipliers_sign_is_flipped(solver, monkeypatch):
    price, ascend = column_generation.price, proxy.ascend

    def flipped_price(compiled, multipliers, *rest):
        return price(compiled, torch.cat([multipliers[:1], -multipliers[1:]]), *rest)

    monkeypatch.setattr(column_generation, "price", flipped_price)
    monkeypatch.setattr(
        proxy, "ascend", lambda matrix, m, violations, *rest: ascend(matrix, m, -violations, *rest)
    )
    assert not _multipliers_steer_the_model(solver)


@SOLVERS
def test_per_class_constraints_with_three_classes(solver):
    y = torch.bucketize(X[:, 0] + X[:, 1] + 0.5 * torch.randn(600), torch.tensor([0.0, 1.2]))
    constraints = dr.demographic_parity(0.1), "recall(label=middle) >= 0.5"
    levels = {"label": ["low", "middle", "high"]}
    ensemble = _fit(
        *constraints, batch=(X, y, GROUP), outputs=3, solver=solver, steps=120, levels=levels
    ).ensemble
    p = [(votes(ensemble, X) == label).double() @ ensemble.weights for label in range(3)]
    assert max(spread(each, GROUP) for each in p) <= 0.1 + 1e-7
    assert p[1][y == 1].mean() >= 0.5 - 1e-7
    assert torch.stack(p, 1).gather(1, y[:, None]).mean() > 0.5


def test_parity_over_classes_costs_no_more_than_ignoring_the_feature_that_shows_the_group():
    x, _, group = people(3000)
    fair_part = x[:, 1] + x[:, 2]
    y = torch.bucketize(fair_part + 0.2 * x[:, 0] + 0.6 * x[:, 3], torch.tensor([-1.0, 0.0, 1.0]))
    x = x[:, :3]
    blind = torch.bucketize(fair_part + 0.15, torch.tensor([-1.0, 0.0, 1.0]))
    slack = max(spread(blind == label, group) for label in range(4))
    figures = reported(
        fit(dr.Linear(dr.Problem(dr.demographic_parity(slack)), x, 4), (x, y, group), steps=150)[0]
    )
    assert figures.violation <= 0
    assert figures.objective <= (blind != y).double().mean() + 0.005


def test_rare_positives_in_four_groups_cost_no_more_than_in_fairlearn():
    reductions = pytest.importorskip("fairlearn.reductions")
    from sklearn.linear_model import LogisticRegression

    torch.manual_seed(2)  # rows on which column generation stalls unless it restarts
    group = torch.randint(4, (4000,))
    x = torch.randn(4000, 8) + 0.4 * torch.randn(4, 8)[group]
    score = x @ torch.randn(8) + torch.randn(4000)
    y = (score > score.quantile(0.85)).long()
    peer = reductions.ExponentiatedGradient(
        LogisticRegression(), reductions.EqualizedOdds(difference_bound=0.01)
    )
    peer.fit(x.numpy(), y.numpy(), sensitive_features=group.numpy())
    p = torch.tensor(peer._pmf_predict(x.numpy())[:, 1])
    slack = max(spread(p[y == label], group[y == label]) for label in (0, 1))
    figures = reported(fit(dr.Linear(dr.Problem(dr.equalized_odds(slack)), x), (x, y, group), steps=360)[0])
    assert figures.violation <= 0
    assert figures.objective <= (p - y).abs().mean() + 0.005


def test_a_hundred_groups():
    x, y, group = people(10_000, groups=100)
    lagrangian = _fit(dr.demographic_parity(0.25), batch=(x, y, group))
    p = chance(lagrangian.ensemble, x)
    assert spread(p, group) <= 0.25 + 1e-7 < spread(y, group)
    assert (p - y).abs().mean() < 0.3


def test_a_group_without_positives_is_named_with_its_rate():
    with pytest.warns(dr.DerandWarning, match=r"tpr\(group='Male'\) is undefined.*no positive rows"):
        _fit(dr.equalized_odds(), batch=(X, Y * (1 - GROUP), GROUP), levels={"group": ["Female", "Male"]})


def test_conflicting_constraints_give_the_closest_model_and_only_they_are_named():
    with pytest.warns(dr.DerandWarning, match="cannot all be met") as caught:
        lagrangian = _fit("positive_rate() >= 0.6", "positive_rate() <= 0.4", "gap(positive_rate()) <= 0.1")
    message = str(caught.pop(dr.DerandWarning).message)
    assert ">= 0.6 (by 0.1000)" in message
    assert "<= 0.4 (by 0.1000)" in message
    assert "gap" not in message
    assert chance(lagrangian.ensemble, X).mean() == pytest.approx(0.5, abs=1e-6)


def test_a_near_constant_model_is_reported_beside_the_constant():
    constant = 1 - Y.float().mean()
    with pytest.warns(
        dr.DerandWarning, match=rf"hardly better than a constant.*constant's is {constant:.4f}"
    ):
        _fit("positive_rate() >= 0.995")


@SOLVERS
def test_precision_is_met_on_true_rates_and_not_by_accepting_nobody(solver):
    lagrangian = _fit("precision() >= 0.93", solver=solver, steps=120)
    p = chance(lagrangian.ensemble, X)
    assert (p * Y).sum() / p.sum() >= 0.93 - 1e-7
    assert p[Y == 1].mean() > 0.3


def test_an_unreachable_precision_is_unmet_rather_than_met_by_accepting_nobody():
    x = torch.zeros_like(X)
    with pytest.warns(dr.DerandWarning, match=r"Unmet: precision\(\) >= 0.9"):
        assert reported(_fit("precision() >= 0.9", batch=(x, Y, GROUP))).violation > 0


def test_churn_against_earlier_decisions():
    old = (X[:, 1] > 0).long()
    p = chance(_fit("churn('old') <= 0.1", batch=(X, Y, {"old": old})).ensemble, X)
    assert (p - old).abs().mean() <= 0.1 + 1e-7
    assert (p - Y).abs().mean() < (old != Y).float().mean() - 0.03


def test_floors_on_many_classes_recalls_do_as_well_as_class_weights():
    classes = 20
    y = torch.multinomial(1 / torch.arange(1.0, classes + 1), 3000, replacement=True)
    x = 0.55 * torch.randn(classes, 16)[y] + torch.randn(3000, 16)
    weighted = torch.nn.Linear(16, classes)
    optimizer = torch.optim.Adam(weighted.parameters(), 0.1)
    for _ in range(90):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(weighted(x), y, weight=1 / y.bincount()).backward()
        optimizer.step()
    is_right = (weighted(x).argmax(1) == y).float()
    floor = (y.bincount(is_right) / y.bincount()).min().item()
    problem = dr.Problem(dr.recall(label=label) >= floor for label in range(classes))
    lagrangian, _ = fit(dr.Linear(problem, x, classes), (x, y, None), lagrangian=dr.Lagrangian(every=9))
    right = (votes(lagrangian.ensemble, x) == y[:, None]).double() @ lagrangian.ensemble.weights
    assert (y.bincount(right) / y.bincount()).min() >= floor - 1e-7
    assert right.mean() >= is_right.mean()


def test_messages_name_the_validation_rows_where_those_are_constrained():
    train, held_out = people(400), people(400, seed=1)
    problem = dr.Problem(dr.positive_rate() >= 0.7, dr.positive_rate() <= 0.3)
    post = dr.Derandomize(dr.Hashing(strict=True))
    runner = trainer(dr.Lagrangian(constrain_on="val"), post, max_steps=5)
    with pytest.warns(dr.DerandWarning, match="cannot all be met on the validation rows"):
        runner.fit(
            dr.Linear(problem, train[0]),
            *(DataLoader(TensorDataset(*rows), 400) for rows in (train, held_out)),
        )
    assert "on the validation rows" in post.models["hashing"].origin["note"]
