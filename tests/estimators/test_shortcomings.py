"""A Classifier says so when its model should not be used, and its advice works."""

import re
import warnings

import numpy as np
import pytest
import torch

import derand_torch as dr
from derand_torch.fitting import pipeline
from derand_torch.fitting.evaluation import shortcomings
from derand_torch.kernels.members import Members
from derand_torch.rates.labels import Labels
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import Rows, count_members


def fitted(x, y, group=None, **settings):
    """The model, and all its warnings as one text."""
    with warnings.catch_warnings(record=True, action="always", category=dr.DerandWarning) as caught:
        model = dr.Classifier(**settings).fit(x, y, sensitive_features=group)
    return model, " ".join(str(each.message) for each in caught)


def events(share, rows=2000, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3))
    risk = 0.8 * x[:, 0] + random.logistic(size=rows)
    return x, risk > np.quantile(risk, 1 - share), random.integers(2, size=rows)


@pytest.mark.parametrize("constraints", [[], dr.demographic_parity(0.05)], ids=["free", "fair"])
def test_a_rare_label_is_named_with_an_objective_that_helps(constraints):
    x, y, group = events(0.04)
    _, said = fitted(x, y, group, constraints=constraints)
    objective = re.search("constant.* One label is rare.* set objective='(.*?)'", said)[1]
    model, said = fitted(x, y, group, constraints=constraints, objective=objective)
    assert "constant" not in said
    x, y, _ = events(0.04, 20_000, seed=1)
    assert model.predict(x)[y].mean() > model.predict(x)[~y].mean() + 0.15


def test_no_objective_is_advised_where_the_limit_forces_the_constant():
    model, said = fitted(*events(0.1), constraints="positive_rate() <= 0")
    assert "The model is constant" in said and "objective=" not in said
    assert not model.predict(events(0.1)[0]).any()


def test_a_strategy_that_loses_the_constraint_is_named_and_a_good_model_is_not():
    x, y, group = events(0.5)
    x[:, 0] += group
    for strategy, misses in ((dr.Draw(), True), (dr.Auto(), False)):
        model, said = fitted(
            x, y, group, constraints="abs(positive_rate() - 0.3) <= 0.001", strategy=strategy
        )
        assert (abs(model.predict(x).mean() - 0.3) > 0.001 + 1e-9) == ("The model misses" in said) == misses
        assert "constant" not in said


@pytest.mark.parametrize("column", [0, 1])
def test_a_model_is_called_less_fair_only_if_its_gap_is_larger(column):
    """The first member stands for the unconstrained model. Only the second reads the group."""
    x, y, group = map(torch.from_numpy, events(0.5))
    x[:, 1] += group
    rows = Rows.of(x.float(), Labels.of(y.long(), group))
    data = pipeline.prepare(dr.Problem(dr.demographic_parity(0.1)), 1, rows)
    layers = [torch.nn.Linear(3, 1, bias=False).requires_grad_(False) for _ in range(2)]
    for layer, weight in zip(layers, torch.eye(3), strict=False):
        layer.weight[0] = weight
    members = Members.of(layers, data.compiled.output, rows.widest())
    pool = Pool.of(members, data.compiled.terms(count_members(members, data.compiled, rows)))
    ensemble = Ensemble.of(pool, torch.eye(2, dtype=torch.float64)[column])
    said = " ".join(shortcomings.of_search(dr.Strategy.member(ensemble, 0), ensemble, data))
    gaps = [
        abs((x[group == 0, i] > 0).double().mean() - (x[group == 1, i] > 0).double().mean()) for i in (1, 0)
    ]
    assert (
        ("its largest gap is {:.4f}, against {:.4f}".format(*gaps) in said) == ("less fair" in said) == column
    )
