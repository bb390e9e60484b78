"""Holds the rows of one pass in memory: all of them if they fit, otherwise a weighted sample."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.hashing import RANGE, fingerprint, mix
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Batch, Rows

MAX_ROWS = 250_000
MAX_BYTES = 2**30
_FLOOR = 200  # rows of each label and group that a sample keeps, however rare they are


def gather(
    batches: Iterable[Batch], max_rows: int = MAX_ROWS, by_label: bool = True, min_group: int = 0
) -> Rows:
    """If rows are left out, the weights of those kept add up to the true total of each label and group.

    No group is thinned to fewer rows than `min_group`.
    """
    held: list[Batch] = []
    count = 0
    limit = 0
    sample = None
    for inputs, labels in batches:
        if not limit:
            row_bytes = sum(tensor[:1].nbytes for tensor in inputs.tensors())
            limit = max(1, min(max_rows, MAX_BYTES // row_bytes))
        held.append((inputs, labels))
        count += len(labels)
        if count > limit:
            sample = _Sample(limit, by_label, min_group) if sample is None else sample
            sample.add(held)
            held = []
            count = 0
    if sample is not None:
        sample.add(held)
        return sample.rows()
    if not held:
        raise DerandError("The data loader gave no rows.")
    return merge(held)


def merge(batches: Iterable[Batch]) -> Rows:
    """Join the batches whose rows have one shape."""
    by_shape: dict[tuple[torch.Size, ...], list[Batch]] = {}
    for batch in batches:
        by_shape.setdefault(tuple(tensor.shape[1:] for tensor in batch[0].tensors()), []).append(batch)
    blocks = [Inputs.join([inputs for inputs, _ in same]) for same in by_shape.values()]
    return Rows(blocks, Labels.join([labels for same in by_shape.values() for _, labels in same]))


def _totals(stratum: Tensor, labels: Labels) -> Tensor:
    return stratum.cpu().bincount(None if labels.weight is None else labels.weight.cpu()).double()


class _Sample:
    """Every row draws a priority. The lowest stay: `limit` overall, and a floor in each stratum."""

    def __init__(self, limit: int, by_label: bool, min_group: int) -> None:
        self.limit = limit
        self.by_label = by_label
        self.min_group = min_group
        self.seen = 0
        self.totals: Counter[int] = Counter()  # of each stratum's weights
        self.kept: list[tuple[Inputs, Labels, Tensor]] = []

    def add(self, batches: list[Batch]) -> None:
        for inputs, labels in merge(batches) if batches else ():
            start = self.seen
            self.seen += len(labels)
            priority = mix(torch.arange(start, start + len(labels), device=labels.y.device) + 1) % RANGE
            strata, stratum = self._strata(labels).unique(return_inverse=True)
            self.totals.update(dict(zip(strata.tolist(), _totals(stratum, labels).tolist(), strict=True)))
            self.kept.append((inputs, labels, priority))
        priority = torch.cat([priority for _, _, priority in self.kept])
        strata = torch.cat([self._strata(labels) for _, labels, _ in self.kept])
        stratum = strata.unique(return_inverse=True)[1]
        order = (stratum * RANGE + priority).argsort()
        starts = torch.searchsorted(stratum[order], stratum[order])
        rank = torch.empty_like(order)
        rank[order] = torch.arange(len(order), device=order.device) - starts
        floor = max(1, self.min_group, min(_FLOOR, self.limit // len(self.totals)))
        stays = (priority <= priority.kthvalue(min(self.limit, len(priority))).values) | (rank < floor)
        parts = stays.split([len(labels) for _, labels, _ in self.kept])
        self.kept = [
            (inputs[rows], labels[rows], priority[rows])
            for (inputs, labels, priority), rows in zip(self.kept, parts, strict=True)
            if rows.any()
        ]

    def rows(self) -> Rows:
        rows = merge((inputs, labels) for inputs, labels, _ in self.kept)
        strata, stratum = self._strata(rows.labels).unique(return_inverse=True)
        totals = torch.tensor([self.totals[each] for each in strata.tolist()], dtype=torch.float64)
        factors = (totals / _totals(stratum, rows.labels)).nan_to_num(0.0, 0.0).to(stratum.device)[stratum]
        weight = factors if rows.labels.weight is None else factors * rows.labels.weight
        labels = replace(rows.labels, weight=weight)
        return Rows(rows.blocks, labels, is_sample=True, came_unweighted=not rows.has_users_weights)

    def _strata(self, labels: Labels) -> Tensor:
        y = labels.y if self.by_label else torch.zeros_like(labels.y)
        return fingerprint([torch.stack([each.long() for each in (y, *labels.attributes.values())], dim=1)])
