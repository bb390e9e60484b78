"""Keeps the solvers from fitting the noise of small groups.

A rate that is counted on 50 rows is mostly chance. So a cell's rows give up part of their weight to
stand-ins: rows with the same label, drawn by their estimated probability of being in that group. Every count
then blends the cell's own rate with the one that the probabilities predict, and no solver or strategy need
know. The blend is the posterior mean under a prior that is centred on the prediction.
"""

from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.rates.cells import add_up
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows

TRUSTED_ROWS = 150  # as many as the prediction is worth, so a rate of more rows rests mostly on its count

_STAND_INS = 2_000  # for a cell that gives up all its weight
_ALL_STAND_INS = 40_000


def row_weights(labels: Labels) -> Tensor:
    ones = torch.ones(len(labels), dtype=torch.float64, device=labels.y.device)
    return ones if labels.weight is None else labels.weight


def cell_sizes(compiled: CompiledProblem, labels: Labels) -> Tensor:
    """Each cell's rows, where unequal weights count as fewer (Kish). An empty cell has no noise: infinity."""
    labels = labels.map(Tensor.cpu)
    weight = row_weights(labels)
    cells = compiled.cells(labels)
    total, of_squares = (add_up(each, cells, compiled.cells.count) for each in (weight, weight.square()))
    return torch.where(total > 0, total.square() / of_squares, torch.inf)


def smoothed(
    rows: Rows, compiled: CompiledProblem, probabilities: Tensor, places: Tensor, below: float = torch.inf
) -> Rows:
    """The `rows`, and stand-ins for each cell of fewer rows than `below`.

    `probabilities` `[rows, k]` are each row's for the cells `places` `[k]`, label by label.
    """
    labels = rows.labels.map(Tensor.cpu)
    sizes = cell_sizes(compiled, labels)
    given_up = torch.where(sizes < below, TRUSTED_ROWS / (sizes + TRUSTED_ROWS), 0.0)
    counts = (given_up * (_ALL_STAND_INS / given_up.sum()).clamp(max=_STAND_INS)).ceil()
    weight = row_weights(labels)
    (cell,) = compiled.cells(labels).T
    by_label = probabilities.cpu().unflatten(1, (compiled.output.classes, -1))

    sources = []
    parts = [replace(labels, weight=weight * (1 - given_up[cell]))]
    for label, own_places in enumerate(places.reshape(by_label.shape[1:])):
        # In the order of the label's probability, evenly spaced rows have the right mix of decisions.
        alike = (labels.y == label).nonzero()[:, 0]
        alike = alike[by_label[alike, label].sum(1).argsort(stable=True)]
        of_group = torch.nn.functional.normalize(by_label[alike, label].double() + 1e-9, p=1)
        for place, mass in zip(own_places.tolist(), of_group.T * weight[alike], strict=True):
            if count := int(counts[place]):
                inside = cell == place
                drawn, times = alike[_evenly(mass, count)].unique(return_counts=True)
                like_the_cell = labels[inside.nonzero()[0].expand(len(drawn))]
                key = None if labels.key is None else labels.key[drawn]
                share = given_up[place] * times / count
                parts.append(replace(like_the_cell, key=key, weight=weight[inside].sum() * share))
                sources.append(drawn)
    (inputs,) = rows.blocks
    device = rows.labels.y.device
    stand_ins = inputs.select(torch.cat(sources).to(device))
    return Rows([inputs, stand_ins], Labels.join(parts).map(lambda x: x.to(device)), rows.is_sample)


def _evenly(mass: Tensor, count: int) -> Tensor:
    """The places of `count` evenly spaced points along the cumulative `mass`. They vary less than draws."""
    ends = mass.cumsum(0)
    return torch.searchsorted(ends, (torch.arange(count) + 0.5).double() / count * ends[-1])
