"""What distilling a forest and distilling a linear model have in common."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from derand_torch.distillation.monotone import Order
from derand_torch.distillation.one_cut import Scorer
from derand_torch.distillation.steering import Steering
from derand_torch.kernels.heads import WHOLE

_SAME_PROBABILITY = 1e-5
_MOST_ROWS = 200_000


@dataclass(frozen=True)
class Task:
    """The rows on which the constraints are measured, and what a correction must respect.

    Attributes:
        weight: That of each training row. They come first, and the rest may repeat them.
        probabilities: `[rows, 2, groups]`, where the members are heads on those.
        teacher: The margins of the mean of such heads.
        unread: Features that a correction must leave alone.
        blanks: By the features of a category, its codes for an unseen and for a missing value.
    """

    x: Tensor
    weight: Tensor
    steering: Steering
    probabilities: Tensor | None
    teacher: Tensor | None
    orders: Sequence[Order]
    unread: Collection[int]
    blanks: Mapping[range, list[int]]

    @property
    def sample(self) -> slice:
        """Evenly spaced training rows, as many as a regression needs."""
        return slice(0, len(self.weight), -(-len(self.weight) // _MOST_ROWS))

    def with_groups(self, scores: Tensor) -> Tensor:
        """`[rows, k]`: the scores, a one, and each group's probability but the first's, given each label."""
        assert self.probabilities is not None
        joint = self.probabilities + 1e-3
        of_group = (joint / joint.sum(2, keepdim=True))[..., 1:].flatten(1)
        return torch.column_stack([scores, torch.ones(len(scores)), of_group])

    def surprise(self, log_odds: Tensor, odds: Tensor) -> Tensor:
        """By how much a row's log odds out of fold differ from the label model's own; else zero.

        The constraints are measured with this added, so that a row which the model knows counts as a new one.
        Rows that the model cannot tell apart share one value, since no cut could split them. The more
        they are, the less it knows any one of them, so that value is divided by their number.
        """
        assert self.probabilities is not None
        of_label = self.probabilities.sum(2)
        shifted = log_odds + (odds[1] / odds[0]).log()
        is_other = (of_label[:, 1] / WHOLE - shifted.sigmoid()).abs() > _SAME_PROBABILITY
        negative, positive = of_label[is_other].clamp(min=1).log().unbind(1)
        values, kind = log_odds.unique(return_inverse=True)
        count = partial(torch.bincount, minlength=len(values))
        totals = count(kind[is_other], positive - negative - shifted[is_other])
        sharers = count(kind[is_other]) * count(kind[: len(self.weight)])
        return (totals / sharers.clamp(min=1))[kind].double() * is_other


class Candidate(NamedTuple):
    """A scorer that is built only if it is chosen. `sums` are its own, and are measured with `surprise`."""

    build: Callable[[], Scorer]
    sums: Tensor
    surprise: Tensor
    note: str

    @property
    def scores(self) -> Tensor:
        return self.sums + self.surprise
