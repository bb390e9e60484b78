import pytest
import torch
from helpers import people
from torch import nn
from training.users import Net, mlp, spread

import derand_torch as dr

X, Y, GROUP = people(4000)


def test_members_and_weights_of_ones_own():
    members, weights = [mlp(), nn.Linear(5, 1), mlp()], [1, 3, 0]
    post = dr.Derandomize(dr.Threshold(), fine=dr.Hashing(seed=0), coarse=dr.VarBin(seed=0))
    models = post.fit(members, weights, X)
    first, second = ((member(X)[:, 0] > 0).long() for member in members[:2])
    torn = first != second
    assert torch.equal(models["threshold"](X), second)
    for name in ("fine", "coarse"):
        decisions = models[name](X)
        assert torch.equal(decisions[~torn], first[~torn])
        assert (decisions == second)[torn].float().mean() == pytest.approx(0.75, abs=0.06)
    assert members[0].training
    assert members[0][0].weight.dtype == torch.float32


def test_balanced_keeps_the_rates_of_a_problem():
    members = [nn.Linear(5, 1), nn.Linear(5, 1)]
    post = dr.Derandomize(dr.Balanced(seed=0))
    model = post.fit(members, [0.5, 0.5], X, Y, GROUP, problem=dr.Problem(dr.demographic_parity()))[
        "balanced"
    ]
    p = sum((member(X)[:, 0] > 0).double() for member in members) / 2
    assert spread(model(X), GROUP) == pytest.approx(spread(p, GROUP), abs=0.01)
    with pytest.raises(dr.DerandError, match="needs the labels"):
        post.fit(members, [0.5, 0.5], X)


def test_several_arguments_and_classes():
    member = Net(lambda self, a, b: self.mlp(a + b), mlp=mlp(3))
    model = dr.Derandomize().fit([member], [1], (X, X.flip(0)))["varbin"]
    assert torch.equal(model(X, X), member(X, X).argmax(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([mlp()], [1, 1], X), "one weight"),
        (([mlp()], [-1], X), "one weight"),
        (([], [], X), "one weight"),
        (([mlp()], [1], X.numpy()), "must hold tensors"),
        (([mlp()], [1], X, Y[:5]), "y has 5"),
        (([mlp(), mlp(3)], [1, 1], X), "same number"),
        (([torch.sum], [1], X), "from_probabilities"),
        (([mlp(), nn.Sequential(mlp(), nn.Sigmoid())], [1, 1], X), "sigmoid"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(dr.DerandError, match=message):
        dr.Derandomize().fit(*arguments)


def test_bad_strategies():
    with pytest.raises(dr.DerandError, match="not a strategy"):
        dr.Derandomize("varbin")
    with pytest.raises(dr.DerandError, match="share a name"):
        dr.Derandomize(dr.VarBin(seed=0), dr.VarBin(seed=1))
