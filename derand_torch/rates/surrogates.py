"""Smooth stand-ins for counts of decisions, which the model can descend.

`costs` `[rows, events]` is what each event of a row adds to the Lagrangian. Scores are `[rows, width]`.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from derand_torch.kernels.output import Output
from derand_torch.rates.labels import Labels

EDGE_WIDTH = 0.02  # of the sigmoid that stands for a bin's edge, on the scale of 0 to 1
_SHARPNESS = 4.0  # of the softmax that stands for deciding a class


def _full_precision(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def weighted(costs: Tensor, labels: Labels) -> Tensor:
    """`costs` `[rows, ...]` times the rows' weights, scaled to a mean of one to keep the loss's size."""
    if labels.weight is None:
        return costs
    relative = labels.weight / labels.weight.mean().clamp(min=1e-300)
    return costs * relative.to(costs.dtype)[:, None]


def plain(output: Output, scores: Tensor, labels: Labels) -> Tensor:
    """The usual loss, for when no multipliers apply."""
    scores = _full_precision(scores)
    if output.kind == "multiclass":
        losses = F.cross_entropy(scores, labels.y.long(), reduction="none")[:, None]
    else:
        loss = F.mse_loss if output.kind == "regression" else F.binary_cross_entropy_with_logits
        losses = loss(scores, labels.y.to(scores.dtype)[:, None].expand_as(scores), reduction="none")
    return weighted(losses, labels).mean()


def logistic(output: Output, scores: Tensor, costs: Tensor) -> Tensor:
    """Cost-sensitive log loss, least where the decision is the cheapest one.

    For classes, `costs` must be shifted so that each row's largest is zero.
    """
    scores = _full_precision(scores)
    if output.kind == "multiclass":
        return (costs * scores.log_softmax(1)).sum() / len(scores)
    return (costs.abs() * F.softplus(costs.sign() * scores)).sum() / len(scores)


def expected_cost(scores: Tensor, costs: Tensor) -> Tensor:
    """The cost of drawing a class by a sharp softmax. It is not convex, but close to the true cost."""
    return (costs * (_SHARPNESS * _full_precision(scores)).softmax(1)).sum() / len(scores)


def hinge(output: Output, scores: Tensor, costs: Tensor, gains: Tensor) -> Tensor:
    """An upper bound on `costs` for the events that happen plus `gains` for those that do not."""
    margin = _full_precision(scores)
    if output.kind == "multiclass":
        best, second = margin.topk(2, dim=1).values.split(1, dim=1)
        margin = margin - torch.where(margin == best, second, best)
    return (costs * F.relu(1 + margin) + gains * F.relu(1 - margin)).sum() / len(scores)


def soft_bins(scores: Tensor, y: Tensor, costs: Tensor, edges: Tensor) -> Tensor:
    """Regression: the squared error itself, and a sigmoid at each edge."""
    scores = _full_precision(scores)
    events = torch.cat([(scores - y[:, None]).square(), ((scores - edges) / EDGE_WIDTH).sigmoid()], dim=1)
    return (costs * events).sum() / len(scores)
