"""How a figure changes between two models, from their decisions on the same rows."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.units import unit_tables
from derand_torch.guarantees.verdicts import as_limit, known
from derand_torch.rates.compiled import CompiledProblem

_DRAWS = 1_000
_BATCHES = 4_000  # more units than that are resampled in random batches, which are as independent as they


@dataclass(frozen=True)
class Change:
    """`low` to `high` estimates the range of the true `new` − `old`. None cannot be measured."""

    name: str
    old: float | None
    new: float | None
    change: float | None
    low: float | None
    high: float | None


def changes(old: Tensor, new: Tensor, measured: Measured, confidence: float) -> list[Change]:
    """The objective's and then each constraint's, by a Bayesian bootstrap that reweighs both models alike.

    The intervals are symmetric, since a gap is biased upward and percentiles would double that bias.
    """
    counting = measured.counting
    tables = [unit_tables(counting, decisions, measured.labels) for decisions in (old, new)]
    units = tables[0].shape[0]
    random = np.random.default_rng(0)
    batch = random.permutation(units) % _BATCHES
    gathering = sparse.csr_array((np.ones(units), (batch, np.arange(units))))
    weights = random.exponential(size=(1 + _DRAWS, gathering.shape[0]))
    weights[0] = 1  # the rows as they are
    before, after = (_figures(counting, weights @ (gathering @ table)) for table in tables)

    change = after - before
    reach = np.quantile(np.abs(change[1:] - change[0]), confidence, axis=0)
    problem = counting.problem
    names = [str(problem.objective), *(str(as_limit(each)[0]) for each in problem.constraints)]
    for index, ratio in counting.ratio_limits.items():
        names[1 + index] = ratio.in_words(counting.classes)
    columns = before[0], after[0], change[0], change[0] - reach, change[0] + reach
    return [
        Change(name, *map(known, row))
        for name, row in zip(names, np.transpose(columns).tolist(), strict=True)
    ]


def _figures(compiled: CompiledProblem, flat_tables: np.ndarray) -> np.ndarray:
    """`[tables, 1 + constraints]`: the objective, and the quantity that each constraint limits."""
    tables = torch.from_numpy(flat_tables).reshape(len(flat_tables), compiled.cells.count, -1)
    terms = compiled.terms(tables)
    objective = compiled.loss(terms) * (-1 if compiled.problem.maximize else 1)
    excess = compiled.excess_by_constraint(terms).numpy()
    limits = map(as_limit, compiled.problem.constraints)
    quantities = [limit + sign * column for (_, limit, sign), column in zip(limits, excess.T, strict=True)]
    ratios = compiled.ratio_by_constraint(terms).numpy()
    for index in compiled.ratio_limits:
        quantities[index] = ratios[:, index]
    return np.column_stack([objective.numpy(), *quantities])
