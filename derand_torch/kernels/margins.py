"""The members' scores before they become decisions, from which risk scores and reasons are read."""

import torch
from torch import Tensor

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members


def own_scores(members: Members, x: Tensor, member: Tensor) -> Tensor:
    """`[rows, width]`: what each row's own `member` gives it."""
    batch = members.project(Inputs((x,)))
    return members.bank(batch, members.source[member]) + members.offsets[member]


def mean_scores(members: Members, x: Tensor, weights: Tensor) -> Tensor:
    """`[rows, width]`: the members' scores, weighted by `weights` `[members]` or `[rows, members]`."""
    scores = members.bank(members.project(Inputs((x,)))).index_select(1, members.source) + members.offsets
    shares = weights.double() / weights.sum(-1, keepdim=True)
    first, *rest = (scores * shares[..., None]).unbind(1)  # a fixed order gives the same bits in any batch
    return sum(rest, first)


def lead(scores: Tensor, label: Tensor) -> Tensor:
    """By how much the score of each row's `label` is above that of every other class.

    >>> lead(torch.tensor([[1.0, 5.0, 3.0], [1.0, 5.0, 3.0]]), torch.tensor([1, 0])).tolist()
    [2.0, -4.0]
    """
    others = scores.scatter(1, label[:, None], -torch.inf)
    return scores.gather(1, label[:, None])[:, 0] - others.amax(1)
