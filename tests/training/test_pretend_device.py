"""Training, measuring and deciding on a pretend accelerator, with float64 and without."""

from copy import deepcopy

import lightning as L
import pytest
import torch
from helpers import trainer
from torch import nn
from training.pretend import Pretend
from training.users import GROUP, Scorer, X, Y, loader, mlp

import derand_torch as dr
from derand_torch.training.loader import TensorBatches

both = pytest.mark.parametrize("float64", [True, False], ids=["like CUDA", "like MPS"])


def frozen_mlp():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def given(strategy, x=X, **more):
    torch.manual_seed(0)
    members = [mlp(), mlp()]
    problem = dr.Problem(dr.demographic_parity(0.05))
    return dr.Derandomize(one=strategy).fit(members, [0.5, 0.5], x, Y, GROUP, problem=problem, **more)["one"]


def test_it_refuses_what_a_real_device_would():
    with Pretend(float64=False) as pretend:
        away = X.to(pretend.device)
        assert (away + 1).device == pretend.device
        with pytest.raises(RuntimeError, match="same device"):
            away + X
        with pytest.raises(TypeError, match="float64"):
            away.double()


@both
@pytest.mark.parametrize(("solver", "net"), [("lp", frozen_mlp), ("proxy", mlp)])
def test_training_gives_the_cpus_models(float64, solver, net):
    def fit(make_trainer):
        torch.manual_seed(0)
        post = dr.Derandomize(dr.VarBin(), dr.Balanced(clusters=8))
        lagrangian = dr.Lagrangian(solver, every=3, max_rows=400)  # a sample, whose rows have weights
        module = Scorer(net(), step=lambda self, b: self.problem(self(b[0]), *b[1:3], sample_weight=b[3]))
        make_trainer(lagrangian, post, max_epochs=3).fit(module, loader(X, Y, GROUP, 1.0 + Y, batch_size=200))
        return post.models

    expected = {name: model(X) for name, model in fit(trainer).items()}
    with Pretend(float64) as pretend:
        for name, model in fit(pretend.trainer).items():
            assert torch.equal(model(X.to(pretend.device)).cpu(), expected[name])


def test_the_applications_batches_reach_a_device_without_float64():
    batch = X, Y, {"group": GROUP, "sample_weight": torch.ones(len(Y), dtype=torch.float64)}
    with Pretend(float64=False) as pretend:
        runner = pretend.trainer(lagrangian := dr.Lagrangian(every=3), max_steps=6)
        runner.fit(
            dr.Linear(dr.Problem(dr.demographic_parity(0.05)), X), TensorBatches(runner, batch, None, 6, 0)
        )
    assert lagrangian.history[-1]["snapshot/objective"] < 0.35


@both
@pytest.mark.parametrize("moved", [False, True])
def test_deciding_with_a_key_that_stays_on_the_cpu(float64, moved):
    key = torch.arange(len(X))
    model = given(dr.Hashing(), key=key)
    expected = model.explain(X, key=key)
    with Pretend(float64) as pretend:
        model = deepcopy(model).to(pretend.device) if moved else model
        found = model.explain(X.to(pretend.device), key=key)
        assert found.decision.device == pretend.device
        assert torch.equal(found.decision.cpu(), expected.decision)
        assert torch.allclose(found.probability.cpu().double(), expected.probability)


@both
def test_metrics(float64):
    problem = dr.Problem(dr.equalized_odds())
    expected = dr.Violation(problem)(X[:, 0], Y, GROUP).item()
    with Pretend(float64) as pretend:
        batch = (each.to(pretend.device) for each in (X[:, 0], Y, GROUP))
        assert dr.Violation(problem).to(pretend.device)(*batch).item() == expected


@both
@pytest.mark.parametrize("clustering", ["tree", "kmeans"])
def test_clusters_do_not_depend_on_the_order_of_sums(float64, clustering):
    strategy = dr.VarBin(clusters=8, clustering=clustering)
    expected = given(strategy).selector.state_dict()
    with Pretend(float64) as pretend:
        found = given(strategy, X.to(pretend.device)).selector.cpu().state_dict()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


class Placing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 1)

    def forward(self, x):
        return self.layer(x * torch.ones(5, device=self.device, dtype=self.dtype))


@both
def test_a_forward_that_uses_self_device(float64):
    model = dr.Derandomize(dr.Threshold()).fit([Placing()], [1], X)["threshold"]
    with Pretend(float64) as pretend:
        assert torch.equal(model(X.to(pretend.device)).cpu(), model(X))
