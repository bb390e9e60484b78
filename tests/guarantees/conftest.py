from types import SimpleNamespace

import pytest
import torch
from torch import nn

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData


@pytest.fixture(scope="session")
def make_case():
    """An ensemble of linear members with the given `slopes` `[members, outputs, features]`, on some rows."""

    def make(x, y, group, *constraints, slopes, biases=None, weights=None, **settings):
        slopes = torch.as_tensor(slopes, dtype=torch.float32)
        layers = [nn.Linear(x.shape[1], slopes.shape[1]).requires_grad_(False) for _ in slopes]
        for index, layer in enumerate(layers):
            layer.weight.copy_(slopes[index])
            layer.bias.fill_(0.0 if biases is None else biases[index])
        rows = Rows([Inputs((x,))], Labels.of(y, group))
        compiled = CompiledProblem.of(Problem(*constraints, **settings), slopes.shape[1], rows.labels)
        weights = torch.tensor(weights or [1 / len(layers)] * len(layers), dtype=torch.float64)
        ensemble = Ensemble(Members.of(layers, compiled.output, rows.blocks[0]), weights)
        return SimpleNamespace(
            rows=rows,
            compiled=compiled,
            ensemble=ensemble,
            data=FitData(rows, compiled),
            take=lambda chosen: Rows([Inputs((x[chosen],))], rows.labels[chosen]),
        )

    return make
