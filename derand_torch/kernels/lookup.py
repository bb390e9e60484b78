"""Finding a value's interval among sorted edges, by table look-up."""

import torch
from torch import Tensor

_SLOTS = 4096
_MOST_STEPS = 6
_FEW_VALUES = 8192


def interval_of(values: Tensor, edges: Tensor) -> Tensor:
    """`torch.bucketize(values, edges)`, several times as fast for many values on a CPU.

    A value's slot never falls as the value rises, so only the edges in its own slot are left to compare.
    """
    values = values.contiguous()
    if torch.compiler.is_exporting() or not values.is_cpu or len(values) < _FEW_VALUES or not len(edges):
        return torch.bucketize(values, edges)
    scale = (_SLOTS - 1) / (edges[-1] - edges[0]).clamp(min=1e-200)

    def slot(x: Tensor) -> Tensor:
        return (x - edges[0]).mul_(scale).clamp_(0, _SLOTS - 1).long()

    crowd = slot(edges).bincount(minlength=_SLOTS)
    if (steps := int(crowd.max())) > _MOST_STEPS:
        return torch.bucketize(values, edges)
    below = (crowd.cumsum(0) - crowd).index_select(0, slot(values))
    ends = torch.cat([edges, edges.new_full((1,), torch.inf)])
    for _ in range(steps):
        below += values > ends.index_select(0, below)
    return below
