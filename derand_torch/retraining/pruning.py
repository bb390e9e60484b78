"""Drops the trees of a forest that the others can best make up for, so that retrains do not pile them up.

This is Optimal Brain Surgeon (Hassibi and Stork 1993), with one weight for each tree.
"""

import torch
from torch import Tensor

_RIDGE = 1e-3
_ROUNDS = 300  # in which all trees could go. A large forest loses several in each


def curvature(values: Tensor, weight: Tensor) -> Tensor:
    """Of the weighted squared change in a sum of `values` `[rows, trees]`, as their scales change."""
    weight = weight / weight.sum()
    centred = ((values - weight @ values) * weight.sqrt()[:, None]).float()
    covariance = (centred.T @ centred).double()
    return covariance + torch.diag(_RIDGE * covariance.diag() + 1e-12)


def pruned(scales: Tensor, curvature: Tensor, sizes: Tensor, most: float, keep_signs: bool) -> Tensor:
    """The scales for about the same sum, of which those that are not zero have `most` in `sizes`."""
    scales = scales.clone()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(curvature))
    is_kept = torch.ones(len(scales), dtype=torch.bool)
    while sizes[is_kept].sum() > most or (keep_signs and (scales < 0).any()):
        harm = (scales.square() / inverse.diag() / sizes).masked_fill(keep_signs & (scales < 0), -1.0)
        count = min(1 + len(scales) // _ROUNDS, int(is_kept.sum()))
        dropped = harm.masked_fill(~is_kept, torch.inf).topk(count, largest=False).indices
        response = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped]).T
        scales -= response @ scales[dropped]
        inverse -= response @ inverse[dropped]
        is_kept[dropped] = False
        scales *= is_kept
    return scales
