"""The margins that a distilled model learns: those of the mean of an ensemble's heads."""

import torch
from torch import Tensor

from derand_torch.fitting.boosted.heads import heads_of
from derand_torch.kernels.heads import WHOLE
from derand_torch.solvers.ensemble import Ensemble

_FLOOR = 1e-3  # of each side, beside the largest weight


def teacher_margins(ensemble: Ensemble, probabilities: Tensor) -> Tensor:
    """The log of what speaks for accepting a row, over what speaks against it.

    That has the sign of the mean head's score. Unlike the score, it is the label's log odds plus a shift
    wherever the head favours every positive cell and no negative one.
    """
    probabilities = probabilities.flatten(1) / WHOLE
    heads = heads_of(ensemble.members)[:, 0].cpu()
    weights = (
        heads[:, :-1] + heads[:, -1:] / WHOLE
    )  # the probabilities add up to one, so they take the offset
    sizes = (probabilities @ weights.T).abs().mean(0).clamp(min=1)
    mean = (ensemble.weights.cpu().double() / sizes) @ weights
    mean /= mean.abs().max().item() or 1.0
    sides = probabilities @ torch.stack([mean, -mean], dim=1).clamp(min=0)
    speaks_for, speaks_against = (sides + _FLOOR).log().unbind(1)
    return speaks_for - speaks_against
