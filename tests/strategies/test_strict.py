"""Drawing again until the deterministic model meets the constraints."""

import numpy as np
import pytest
import torch
from helpers import people
from torch import nn

import derand_torch as dr

X, Y, GROUP = people(1500)
RANDOM = pytest.mark.parametrize("kind", [dr.Hashing, dr.VarBin, dr.LSH], ids=lambda kind: kind.name)


def constant(bias):
    member = nn.Linear(5, 1)
    nn.init.zeros_(member.weight)
    nn.init.constant_(member.bias, bias)
    return member


def fitted(strategy, *constraints):
    """Of a fair coin, whose draws meet a tight parity only now and then."""
    post = dr.Derandomize(strategy)
    return post.fit([constant(-1), constant(1)], [0.5, 0.5], X, Y, GROUP, problem=dr.Problem(constraints))[
        strategy.name
    ]


def gap(model):
    decisions = model(X).double()
    return abs(decisions[GROUP == 0].mean() - decisions[GROUP == 1].mean()).item()


@RANDOM
def test_the_model_itself_meets_the_constraints(kind):
    draws = []
    for seed in range(5):
        blind, strict = (
            fitted(kind(seed=seed, strict=s), dr.demographic_parity(0.005)) for s in (False, True)
        )
        draws.append(strict.origin["redraws"]["draws"])
        assert gap(strict) <= 0.005
        assert (draws[-1] == 1) == (gap(blind) <= 0.005) == torch.equal(blind(X), strict(X))
        assert f"took {draws[-1]} draw" in strict.origin["note"]
    assert max(draws) > 1


def test_the_closest_draw_is_kept_if_none_passes():
    model = fitted(dr.Hashing(strict=True), dr.positive_rate() >= 0.9)
    share = model(X).double().mean().item()
    assert share > 0.53  # over two standard errors above the coin's
    assert model.origin["redraws"]["miss"] == pytest.approx(0.9 - share)
    assert "none of 1,024 draws" in model.origin["note"]


def test_strict_needs_a_problem():
    with pytest.raises(dr.DerandError, match="needs the labels"):
        dr.Derandomize(dr.VarBin(strict=True)).fit([constant(1)], [1], X)


def test_numpy_numbers_are_numbers():
    assert dr.VarBin(seed=np.int64(5), keep=np.float32(0.5)) == dr.VarBin(seed=5, keep=0.5)
    assert dr.Lagrangian(every=np.int32(2)).history == []
    assert str(dr.equalized_odds(np.float32(0.5))[0]) == "gap(tpr()) <= 0.5"
