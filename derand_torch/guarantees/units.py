"""What each independent unit adds to each rate. A unit is a row, or all the rows of one key."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.counting import events_of
from derand_torch.rates.labels import Labels

_NUMBERS = 2**22  # events held at once


class UnitCounts(NamedTuple):
    """As `Counts`, but each is `[units, rates]`; and how many `times` each unit occurs."""

    above: sparse.csc_array
    below: sparse.csc_array
    perfect: sparse.csc_array
    times: np.ndarray

    def of_rate(self, index: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The three counts of the units that have any, and their `times`."""
        columns = [part[:, [index]] for part in (self.above, self.below, self.perfect)]
        units = np.union1d(columns[1].indices, columns[2].indices)
        return [column.toarray()[units, 0] for column in columns], self.times[units]


def unit_counts(
    compiled: CompiledProblem, decisions: Tensor, labels: Labels, wanted: np.ndarray
) -> UnitCounts:
    """Only the `wanted` rates are counted. A row's squared error is capped at 1."""
    matrix = sparse.diags_array(np.tile(wanted, 3).astype(float)) @ _matrix(compiled)
    counts = (unit_tables(compiled, decisions, labels) @ matrix.T).tocsc()
    count = len(compiled.rates)
    above, below, perfect = (counts[:, part * count : (part + 1) * count] for part in range(3))
    times = labels.times.numpy() if labels.key is None else np.ones(counts.shape[0])
    return UnitCounts(above, below, perfect, times)


def count_covariance(compiled: CompiledProblem, decisions: Tensor, labels: Labels) -> np.ndarray:
    """Between the `counts` of other draws of as many units: `[3 · rates, 3 · rates]`."""
    tables = unit_tables(compiled, decisions, labels)
    times = labels.times.numpy() if labels.key is None else np.ones(tables.shape[0])
    matrix = _matrix(compiled)
    return (matrix @ (tables.T @ (tables * times[:, None])) @ matrix.T).toarray()


def unit_tables(compiled: CompiledProblem, decisions: Tensor, labels: Labels) -> sparse.csr_array:
    """Each unit's own flat table, with its rows' weights."""
    parts = []
    for rows in _blocks(compiled, labels):
        events = events_of(compiled.output, compiled.edges, decisions[rows, None], labels.y[rows])
        parts.append(_tables(compiled, labels[rows], events[:, 0].clamp(max=1).numpy()))
    row = np.arange(len(labels))
    unit = row if labels.key is None else labels.key.unique(return_inverse=True)[1].numpy()
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight.numpy()
    return sparse.csr_array((weight, (unit, row))) @ sparse.vstack(parts)


def row_counts(compiled: CompiledProblem, labels: Labels, events: np.ndarray) -> sparse.csr_array:
    """The unweighted `counts` of each row by itself, `[rows, 3 · rates]`."""
    return _tables(compiled, labels, events) @ _matrix(compiled).T


def cells_counted(compiled: CompiledProblem) -> sparse.csc_array:
    """`[cells, rates]`: not zero where some decision would put a cell's rows in a rate's denominator."""
    count = len(compiled.rates)
    entries = _matrix(compiled)[count:].tocoo()
    where = (entries.col // (compiled.events + 1), entries.row % count)
    return sparse.csc_array((np.abs(entries.data), where), (compiled.cells.count, count))


def _blocks(compiled: CompiledProblem, labels: Labels) -> list[slice]:
    size = max(1, _NUMBERS // ((compiled.events + 1) * len(compiled.cells.partitions)))
    return [slice(start, start + size) for start in range(0, len(labels), size)]


def _matrix(compiled: CompiledProblem) -> sparse.csr_array:
    matrix = compiled.matrix
    return sparse.csr_array((matrix.values().numpy(), tuple(matrix.indices().numpy())), tuple(matrix.shape))


def _tables(compiled: CompiledProblem, labels: Labels, events: np.ndarray) -> sparse.csr_array:
    """Each row's own flat table."""
    cells = compiled.cells(labels).cpu().numpy()
    rows, partitions = cells.shape
    width = compiled.events + 1
    columns = (cells[..., None] * width + np.arange(width)).ravel()
    counts = np.tile(np.c_[events, np.ones(rows)], partitions).ravel()
    starts = np.arange(rows + 1) * partitions * width
    return sparse.csr_array((counts, columns, starts), (rows, compiled.matrix.shape[1]))
