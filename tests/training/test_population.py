"""The loss, the multipliers and the mixture all refer to one population, in whatever shares batches come."""

from functools import cache

import pytest
import torch
from helpers import people
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from training.users import GROUP, Scorer, X, Y, loader, train

import derand_torch as dr


def birds(rows, agreeing, seed):
    """The background is far easier to read than the bird, and agrees with it on this share of the rows."""
    random = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (rows,), generator=random)
    background = y ^ (torch.rand(rows, generator=random) > agreeing)
    noise = torch.randn(rows, 2, generator=random) * torch.tensor([1, 0.1])
    return 2.0 * torch.stack([y, background], dim=1) - 1 + noise, y, 2 * y + background


TRAIN = birds(4000, 0.95, seed=0)


def batches(columns, **settings):
    return DataLoader(range(4000), 500, collate_fn=lambda rows: [each[rows] for each in columns], **settings)


@cache
def worst_error(served, solver):
    torch.manual_seed(0)
    balanced = WeightedRandomSampler(1 / TRAIN[2].bincount()[TRAIN[2]], 4000)
    data = {
        "plain": [batches(TRAIN, shuffle=True)],
        "sampler": [batches(TRAIN, sampler=balanced)],
        "val": [batches(TRAIN, shuffle=True), batches(birds(4000, 0.5, seed=1))],
    }[served]
    problem = dr.Problem(objective=sum(0.25 * dr.error(group=each) for each in range(4)))
    lagrangian = dr.Lagrangian(solver, every=10, constrain_on="val" if served == "val" else "train")
    _, post = train(Scorer(nn.Linear(2, 1), problem), *data, lagrangian=lagrangian, max_epochs=10)
    x, y, group = birds(20_000, 0.5, seed=2)
    is_wrong = post.models["varbin"](x) != y
    return (group.bincount(is_wrong.double()) / group.bincount()).max().item()


@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.parametrize("served", ["sampler", "val"])
def test_balanced_rows_do_not_favour_a_small_group_twice(served, solver):
    assert worst_error("plain", solver) < 0.3  # reading only the bird gives 0.16, and the background 1
    assert worst_error(served, solver) < worst_error("plain", solver) + 0.05


@pytest.mark.parametrize("max_rows", [200, 600], ids=["sample", "all rows"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_only_the_users_own_weights_mark_a_model_as_weighted(is_weighted, max_rows):
    def step(self, batch):
        return self.problem(self(batch[0]), *batch[1:3], sample_weight=batch[3] if is_weighted else None)

    data = loader(X, Y, GROUP, 1.0 + GROUP, sampler=WeightedRandomSampler(1.0 + Y, 600))
    _, post = train(Scorer(step=step), data, lagrangian=dr.Lagrangian(max_rows=max_rows), max_epochs=1)
    statement = dr.certify(post.models["varbin"], *people(300, seed=1), problem=Scorer().problem)
    assert any("weight" in str(caveat) for caveat in statement.caveats) == is_weighted
