"""Reads each label's probability off the members' margins, by curves that were fitted to labelled rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members, lead, mean_scores

Curve = dict[str, list[float]]  # "margins", and the "log_odds" of the label at each


def margins_of(members: Members, weights: Tensor, inputs: Inputs) -> Tensor:
    """`[rows, classes]`, or with one score a row only the positive label's, by the first head."""
    scores = mean_scores(members, inputs, weights)
    if members.output.kind == "binary":
        return scores[:, :1]
    labels = torch.arange(scores.shape[1], device=scores.device)
    return torch.stack([lead(scores, label.expand(len(scores))) for label in labels], dim=1)


def probabilities_at(curves: Sequence[Curve], margins: Tensor) -> Tensor:
    """`[rows, classes]`."""
    probabilities = torch.stack(list(map(_along, curves, margins.T)), dim=1)
    if len(curves) == 1:
        return torch.cat([1 - probabilities, probabilities], dim=1)
    return probabilities / probabilities.sum(1, keepdim=True)


def _along(curve: Curve, margin: Tensor) -> Tensor:
    """Beyond its ends the curve goes on at its overall slope, so that the rows there keep their order.

    >>> curve = {"margins": [0, 1, 2], "log_odds": [0, 3, 4]}
    >>> _along(curve, torch.tensor([-1, 0.5, 1.5, 3])).logit().round(decimals=2)
    tensor([-2.0000,  1.5000,  3.5000,  6.0000])
    """
    knots, log_odds = margin.new_tensor([curve["margins"], curve["log_odds"]])
    overall = ((log_odds[-1] - log_odds[0]) / (knots[-1] - knots[0])).nan_to_num()[None]
    slopes = torch.cat([overall, log_odds.diff() / knots.diff(), overall])
    piece = torch.bucketize(margin.contiguous(), knots)
    start = (piece - 1).clamp(min=0)
    at_margin = (log_odds[start] + slopes[piece] * (margin - knots[start])).clamp(-30, 30)
    return 1 / (1 + (-at_margin).exp())  # the last bit of `sigmoid` depends on the row's place in the batch
