"""Keeps the solvers from fitting the noise of small groups.

A rate that is counted on 50 rows is mostly chance. So a small cell's rows give up part of their weight to
stand-ins: any rows, drawn by their estimated probability of that label and group. Every count then blends
the cell's own rate with the one that the probabilities predict, and no solver or strategy need know.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData

TRUSTED_ROWS = 150  # a cell of n rows below this keeps the share (n/150)² of its weight
_MOST_STAND_INS = 2_000  # for one cell
_FEWEST_STAND_INS = 100
_STAND_INS = 40_000  # for all cells


def cell_sizes(data: FitData) -> Tensor:
    """Each cell's rows, where unequal weights count as fewer (Kish). An empty cell has no noise: infinity."""
    compiled = data.require_compiled("Smoothing")
    labels = data.rows.labels.map(Tensor.cpu)
    weight = _weight(labels)
    cell = compiled.cells(labels)
    total = cell.bincount(weight, compiled.cells.count)
    return torch.where(total > 0, total.square() / cell.bincount(weight.square(), len(total)), torch.inf)


def smoothed(data: FitData, probabilities: Tensor, places: Tensor) -> FitData:
    """`probabilities` `[rows, k]` are each row's for the cells `places` `[k]`, label by label."""
    compiled = data.require_compiled("Smoothing")
    own_share = (cell_sizes(data) / TRUSTED_ROWS).clamp(max=1).square()
    small = (own_share[places] < 1).nonzero()[:, 0].tolist()
    if not small or not len(compiled.limits):
        return data
    (inputs,) = data.rows.blocks
    device = data.rows.labels.y.device
    labels = data.rows.labels.map(Tensor.cpu)
    weight = _weight(labels)
    cell = compiled.cells(labels)
    count = min(_MOST_STAND_INS, max(_FEWEST_STAND_INS, _STAND_INS // len(small)))
    by_label = probabilities.cpu().double().unflatten(1, (compiled.output.classes, -1)).unbind(1)

    @cache
    def ranked(label: int) -> tuple[Tensor, Tensor]:
        """The rows in the order of the label's probability, and the weight that each has for each group."""
        of_label = by_label[label].sum(1)
        order = of_label.argsort(stable=True)
        share = _local_share((labels.y == label)[order], weight[order])
        of_group = by_label[label] / of_label.clamp(min=1e-300)[:, None]
        return order, of_group[order] * (share * weight[order])[:, None]

    sources = []
    parts = [replace(labels, weight=weight * own_share[cell])]
    for column in small:
        inside = cell == places[column]
        label, group = divmod(column, by_label[0].shape[1])
        order, mass = ranked(label)
        drawn, times = order[_evenly(mass[:, group], count)].unique(return_counts=True)
        given_up = weight[inside].sum() * (1 - own_share[places[column]])
        like_the_cell = labels[inside.nonzero()[0].expand(len(drawn))]
        key = None if labels.key is None else labels.key[drawn]
        parts.append(replace(like_the_cell, key=key, weight=given_up * times / count))
        sources.append(drawn)
    stand_ins = inputs.select(torch.cat(sources).to(device))
    rows = Rows([inputs, stand_ins], Labels.join(parts).map(lambda x: x.to(device)), data.rows.is_sample)
    return replace(data, rows=rows, cluster_rows=data.rows, counted_rows=data.rows)


def _weight(labels: Labels) -> Tensor:
    return torch.ones(len(labels), dtype=torch.float64) if labels.weight is None else labels.weight


def _local_share(has_label: Tensor, weight: Tensor) -> Tensor:
    """The label's share among each row's neighbours in this order.

    The model's own estimate would not do: where it is too sure or timid, a small cell would seem to differ
    from a large one that is counted, although their rows are alike.
    """
    run = torch.arange(len(weight)) // math.isqrt(len(weight))
    return (run.bincount(weight * has_label) / run.bincount(weight).clamp(min=1e-300))[run]


def _evenly(mass: Tensor, count: int) -> Tensor:
    """The places of `count` evenly spaced points along the cumulative `mass`. They vary less than draws."""
    ends = (mass + 1e-12).cumsum(0)
    return torch.searchsorted(ends, (torch.arange(count) + 0.5).double() / count * ends[-1])
