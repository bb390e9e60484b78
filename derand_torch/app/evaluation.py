"""Measures models on the three splits. Stochastic figures are exact expectations."""

import math
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from derand_torch.app.tasks import Task
from derand_torch.data.prepare import Dataset
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.program import Program
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import Rows, count_members, count_model
from derand_torch.strategies.orderliness import Neighbours

FRONTIER_COLUMNS = ["slack", "split", "objective", "violation", "disparity", "members"]


def count_all(
    program: Program,
    unconstrained: Deterministic,
    ensemble: Ensemble,
    models: dict[str, Deterministic],
    rows: dict[str, Rows],
) -> dict[tuple[str, str], Tensor]:
    tables = {("unconstrained", split): count_model(unconstrained, program, rows[split]) for split in rows}
    for split in rows:
        tables["stochastic", split] = ensemble.expected(count_members(ensemble.members, program, rows[split]))
    return tables | {
        (name, split): count_model(model, program, rows[split])
        for name, model in models.items()
        for split in rows
    }


def results(
    task: Task,
    dataset: Dataset,
    program: Program,
    tables: dict[tuple[str, str], Tensor],
    models: dict[str, Deterministic],
    test: Rows,
) -> pd.DataFrame:
    """One row for each method and split. Orderliness is measured on the test rows only."""
    figures = {key: program.figures(program.terms(table)) for key, table in tables.items()}
    neighbours = Neighbours(test, dataset.splits["test"].x.shape[1])
    constrained = torch.isin(torch.arange(len(program.rates)), program.limits.index)
    records = []
    for (method, split), own in figures.items():
        reference = figures["stochastic", split]
        drifts = (own.rates - reference.rates)[constrained].abs().nan_to_num(0.0).tolist()
        order = (
            neighbours.orderliness(models[method])
            if split == "test" and method in models
            else (math.nan,) * 2
        )
        rates = dict(zip(map(str, program.rates), own.rates.tolist(), strict=True))
        records.append(
            {
                "method": method,
                "split": split,
                "objective": own.objective,
                "violation": own.violation,
                "disparity": own.disparity,
                "drift": max([*drifts, abs(own.objective - reference.objective)]),
                "orderliness": order[0],
                "agreement": order[1],
            }
            | task.own_figures(rates, dataset)
        )
    return pd.DataFrame(records)


def frontier(
    task: Task, dataset: Dataset, program: Program, pool: Pool, rows: dict[str, Rows]
) -> pd.DataFrame:
    """The best mixture of one training's snapshots at each slack, chosen on the training rows."""
    programs = {
        slack: Program(
            replace(task, slack=slack).problem(dataset), program.output, rows["train"].labels[:1000]
        )
        for slack in task.frontier_slacks()
    }
    if not programs:
        return pd.DataFrame(columns=FRONTIER_COLUMNS)
    weights = torch.stack([best_mixture(each, pool.terms) for each in programs.values()])
    used = weights.amax(0).nonzero()[:, 0]
    members = pool.members.subset(used)
    terms = {
        split: pool.terms[used] if split == "train" else program.terms(count_members(members, program, part))
        for split, part in rows.items()
    }
    records = [
        (slack, split, figures.objective, figures.violation, figures.disparity, int((mixture > 0).sum()))
        for (slack, each), mixture in zip(programs.items(), weights[:, used], strict=True)
        for split in rows
        for figures in [each.figures(mixture @ terms[split])]
    ]
    return pd.DataFrame(records, columns=FRONTIER_COLUMNS)
