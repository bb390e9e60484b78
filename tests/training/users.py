"""A user's module and loader, and checks of what training made of them."""

import lightning as L
import torch
from helpers import people, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import derand_torch as dr
from derand_torch.kernels.inputs import Inputs

SLACK = 0.03
X, Y, GROUP = people(600)


class Scorer(L.LightningModule):
    """`step(self, batch)` stands for the body of a training step."""

    def __init__(self, net=None, problem=None, step=None, optimizer=None):
        super().__init__()
        self.net = nn.Linear(5, 1) if net is None else net
        self.problem = problem or dr.Problem(dr.demographic_parity(SLACK))
        self.step, self.optimizer = step, optimizer

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch, _):
        return self.step(self, batch) if self.step else self.problem(self(batch[0]), *batch[1:])

    def configure_optimizers(self):
        if self.optimizer:
            return self.optimizer(self.parameters())
        return torch.optim.Adam(self.parameters(), 0.05)


class Net(nn.Module):
    """`run(self, ...)` stands for the body of a forward."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, outputs))


def loader(*tensors, **settings):
    return DataLoader(TensorDataset(*tensors or (X, Y, GROUP)), **{"batch_size": 100} | settings)


def train(module, *data, lagrangian=None, strategies=(), callbacks=(), **settings):
    lagrangian, post = lagrangian or dr.Lagrangian(every=6), dr.Derandomize(*strategies)
    runner = trainer(lagrangian, post, *callbacks, **{"max_epochs": 8} | settings)
    runner.fit(module, *data or [loader(shuffle=True)])
    return lagrangian, post


def votes(ensemble, *args, **kwargs):
    """Each member's decisions `[rows, members]`."""
    return ensemble.members(ensemble.members.project(Inputs(args, kwargs)))


def chance(ensemble, *args, **kwargs):
    """Each row's probability of a positive."""
    return votes(ensemble, *args, **kwargs).double() @ ensemble.weights


def spread(values, group):
    means = torch.stack([values[group == each].double().mean() for each in group.unique()])
    return (means.max() - means.min()).item()


def reported(lagrangian):
    return lagrangian._data.compiled.figures(lagrangian.ensemble.training_terms())


def assert_fair_and_useful(lagrangian, p=None, y=Y, group=GROUP):
    """The reported figures are those of every row, parity holds, and the model is far from a constant."""
    p = chance(lagrangian.ensemble, X) if p is None else p
    error, figures = (p - y).abs().mean().item(), reported(lagrangian)
    assert abs(figures.objective - error) < 1e-9
    assert abs(figures.violation - (spread(p, group) - SLACK)) < 1e-7
    assert figures.violation <= 0, figures.violation
    assert error < 0.8 * min(y.float().mean(), 1 - y.float().mean()), error
