"""What the processes of a distributed run exchange. With one process, each function does nothing.

NCCL reduces only tensors on the process's own GPU. So `total` must be given those, and all else travels as
objects, which torch puts on the right device itself.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from derand_torch.fitting.sampling import merge
from derand_torch.solvers.rows import Batch, Rows


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def total(tensor: Tensor) -> Tensor:
    if several():
        dist.all_reduce(tensor := tensor.contiguous())
    return tensor


def first(value: Any) -> Any:
    """The first process's value."""
    box = [value]
    if several():
        dist.broadcast_object_list(box)
    return box[0]


def gathered(value: Any) -> list[Any]:
    """Every process's value."""
    if not several():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def pooled(rows: Rows) -> Rows:
    """Every process's rows, so that all measure snapshots on the same ones."""
    if not several():
        return rows
    device = rows.labels.y.device
    shares = gathered([(x.map(_own_copy), labels.map(_own_copy)) for x, labels in rows])
    is_sample = any(gathered(rows.is_sample))
    came_unweighted = not any(gathered(rows.has_users_weights))
    weighted = any(labels.weight is not None for share in shares for _, labels in share)

    def batches() -> Iterator[Batch]:
        for inputs, labels in (batch for share in shares for batch in share):
            if weighted and labels.weight is None:
                labels = replace(labels, weight=torch.ones(len(labels), dtype=torch.float64))
            yield inputs.map(lambda x: x.to(device)), labels.map(lambda x: x.to(device))

    return replace(merge(batches()), is_sample=is_sample, came_unweighted=came_unweighted)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)  # a slice would carry its whole storage along
