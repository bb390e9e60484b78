"""Picks one vector from each of many sets so that their sum is near zero, by beam search."""

import torch
from torch import Tensor

# The beam is as wide as the work allows.
_WORK = 2**20
_NARROWEST = 64
_WIDEST = 4096
_MOST_AXES = 32
_REACH = 0.03


def cancelling_choices(effects: Tensor) -> Tensor:
    """Choices `[finalists, sets]` with a small |Σ effects|², best first.

    `effects` is `[sets, options, axes]`. Large sets are settled first. A partial sum s is judged by what the
    remaining sets cannot cancel: sᵀ(I + Σ/τ)⁻¹s, where Σ is the covariance of their options and τ a ridge.
    """
    sets, options, _ = effects.shape
    flat = effects.flatten(0, 1)
    effects = effects @ torch.linalg.eigh(flat.T @ flat).eigenvectors[:, -_MOST_AXES:]
    centres = effects.mean(1)
    effects = effects - centres[:, None]
    spreads = effects.mT @ effects / options
    sizes = spreads.diagonal(dim1=1, dim2=2).sum(1)
    ridge = (_REACH * sizes.sum() / sets).clamp(min=1e-30)
    width = min(_WIDEST, max(_NARROWEST, _WORK // (sets * options)))

    remaining = spreads.sum(0)
    identity = torch.eye(effects.shape[2], dtype=effects.dtype)
    sums = centres.sum(0, keepdim=True)
    steps = []
    for index in sizes.argsort(descending=True, stable=True)[: int((sizes > 1e-24).sum())].tolist():
        distinct = _first_of_each(effects[index])
        moves = effects[index, distinct]
        remaining = remaining - spreads[index]
        metric = torch.linalg.inv(identity + remaining / ridge)
        weighed = sums @ metric
        scores = torch.addmm(((moves @ metric) * moves).sum(1), weighed, moves.T, alpha=2)
        scores += (weighed * sums).sum(1, keepdim=True)
        best = scores.flatten().topk(min(width, scores.numel()), largest=False).indices
        parent = best // len(distinct)
        option = best % len(distinct)
        sums = sums[parent] + moves[option]
        steps.append((index, parent, distinct[option]))

    choices = torch.zeros(len(sums), sets, dtype=torch.long)
    beam = torch.arange(len(sums))
    for index, parent, option in reversed(steps):
        choices[:, index] = option[beam]
        beam = parent[beam]
    return choices


def _first_of_each(vectors: Tensor) -> Tensor:
    """Equal options would fill the beam with copies of one path."""
    repeats = (torch.cdist(vectors, vectors, p=1) < 1e-12).tril(-1).any(1)
    return (~repeats).nonzero()[:, 0]
