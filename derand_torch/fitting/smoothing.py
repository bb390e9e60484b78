"""Keeps the solvers from fitting the noise of small groups.

A rate that is counted on 50 rows is mostly chance. So a small cell's rows give up part of their weight to
stand-ins: rows of the same label, drawn by their estimated chance of being in that group. Every count then
blends the cell's own rate with that of similar rows, and no solver or strategy need know.
"""

from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData

_TRUSTED_ROWS = 150  # a cell of n rows below this keeps the share n/150 of its weight
_MOST_STAND_INS = 2_000  # for one cell
_FEWEST_STAND_INS = 200
_STAND_INS = 40_000  # for all cells


def cell_sizes(data: FitData) -> Tensor:
    """Each cell's rows, where unequal weights count as fewer (Kish). An empty cell has no noise: infinity."""
    compiled = data.require_compiled("Smoothing")
    labels = data.rows.labels.map(Tensor.cpu)
    weight = _weight(labels)
    cell = compiled.cells(labels)
    total = cell.bincount(weight, compiled.cells.count)
    return torch.where(total > 0, total.square() / cell.bincount(weight.square(), len(total)), torch.inf)


def own_shares(data: FitData) -> Tensor:
    """The share of each cell's weight that stays with its own rows."""
    return (cell_sizes(data) / _TRUSTED_ROWS).clamp(max=1)


def smoothed(data: FitData, chances: Tensor, places: Tensor) -> FitData:
    """`chances` `[rows, k]` are each row's for the cells `places` `[k]`, label by label."""
    compiled = data.require_compiled("Smoothing")
    shares = own_shares(data)
    small = (shares[places] < 1).nonzero()[:, 0].tolist()
    if not small or not len(compiled.limits):
        return data
    (inputs,) = data.rows.blocks
    device = data.rows.labels.y.device
    labels = data.rows.labels.map(Tensor.cpu)
    weight = _weight(labels)
    cell = compiled.cells(labels)
    count = min(_MOST_STAND_INS, max(_FEWEST_STAND_INS, _STAND_INS // len(small)))
    by_label = chances.cpu().double().unflatten(1, (compiled.output.classes, -1))
    own_label = by_label[torch.arange(len(labels)), labels.y.long()]
    of_group = own_label / own_label.sum(1, keepdim=True).clamp(min=1e-300)
    # Evenly spaced draws in the order of the label's chance cover that range with little noise.
    order = by_label[:, -1].sum(1).argsort(stable=True)

    sources = []
    parts = [replace(labels, weight=weight * shares[cell])]
    for column in small:
        inside = cell == places[column]
        label, group = divmod(column, of_group.shape[1])
        alike = order[labels.y[order] == label]
        drawn, times = alike[_evenly((of_group[:, group] * weight)[alike], count)].unique(return_counts=True)
        given_up = weight[inside].sum() * (1 - shares[places[column]])
        like_the_cell = labels[inside.nonzero()[0].expand(len(drawn))]
        key = None if labels.key is None else labels.key[drawn]
        parts.append(replace(like_the_cell, key=key, weight=given_up * times / count))
        sources.append(drawn)
    stand_ins: Inputs = inputs.select(torch.cat(sources).to(device))
    rows = Rows([inputs, stand_ins], Labels.join(parts).map(lambda x: x.to(device)), data.rows.is_sample)
    return replace(data, rows=rows, cluster_rows=data.rows, counted_rows=data.rows)


def _weight(labels: Labels) -> Tensor:
    return torch.ones(len(labels), dtype=torch.float64) if labels.weight is None else labels.weight


def _evenly(mass: Tensor, count: int) -> Tensor:
    """The places of `count` evenly spaced points along the cumulative `mass`."""
    ends = (mass + 1e-12).cumsum(0)
    return torch.searchsorted(ends, (torch.arange(count) + 0.5).double() / count * ends[-1])
