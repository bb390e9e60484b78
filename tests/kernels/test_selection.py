"""Over the draw of the hash or the shifts, a row's decision has the ensemble's distribution."""

import pytest
import torch
from torch import nn

import derand_torch as dr
from derand_torch.kernels.deterministic import ByMember, ByProbability, class_at, whole_weights
from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.kernels.output import Output
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.clustering import Space

WEIGHTS = torch.tensor([0.1, 0.25, 0.65], dtype=torch.float64)
DRAWS = 1500


@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.LSH(clusters=4), dr.VarBin(clusters=4)], ids=repr)
@pytest.mark.parametrize("output", [Output("binary"), Output("multiclass", 3)], ids=["binary", "classes"])
def test_every_row_is_unbiased_over_seeds(strategy, output):
    torch.manual_seed(0)
    x = torch.cat([torch.zeros(1, 4), 3 * torch.randn(39, 4)])
    networks, inputs = [nn.Linear(4, output.width) for _ in WEIGHTS], Inputs((x,))
    scores = torch.stack([network(x) for network in networks])
    votes = (scores > 0) if output.width == 1 else nn.functional.one_hot(scores.argmax(2), 3)
    expected = torch.tensordot(WEIGHTS, votes.double(), dims=1)

    members = Members.of(networks, output, inputs)
    family = strategy.family(Space(members.grid, Rows([inputs], Labels(torch.zeros(len(x))))))
    module = ByProbability if strategy._by_probability(members) else ByMember
    random = torch.Generator().manual_seed(0)
    decisions = torch.stack(
        [module(members, whole_weights(WEIGHTS), family(random))(x) for _ in range(DRAWS)]
    )

    sampling_error = (expected * (1 - expected) / DRAWS).clamp(min=0).sqrt()
    assert sampling_error.max() > 0
    assert ((output.indicators(decisions).mean(0) - expected).abs() <= 4 * sampling_error + 1e-9).all()


def test_the_share_of_positions_that_say_yes_is_within_half_a_step():
    """The hash is uniform on k positions, so this share is the exact expectation."""
    for chance in torch.rand(200, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).tolist():
        mass = whole_weights(torch.tensor([1 - chance, chance], dtype=torch.float64))
        yes = int(mass[1])
        assert class_at(torch.tensor([0, yes - 1, yes, RANGE - 1]), mass.expand(4, 2)).tolist() == [
            1,
            1,
            0,
            0,
        ]
        assert abs(yes / RANGE - chance) <= 1 / (2 * RANGE)
