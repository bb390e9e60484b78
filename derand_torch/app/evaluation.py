"""Measures models on the three splits. Stochastic figures are exact expectations."""

import math

import pandas as pd
import torch
from torch import Tensor

from derand_torch.app.one_training import Trained
from derand_torch.app.outcome import Outcome
from derand_torch.app.setup import Setup
from derand_torch.app.training import Fitted
from derand_torch.guarantees.certificate import certify
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members, count_model
from derand_torch.strategies.orderliness import Neighbours

Models = dict[str, Deterministic]
Tables = dict[tuple[str, str], Tensor]

_FRONTIER_COLUMNS = ["slack", "split", "objective", "violation", "disparity", "members"]


def evaluate(
    setup: Setup,
    name: str,
    trained: Trained,
    ensemble: Ensemble,
    unconstrained: Deterministic,
    models: Models,
    notes: list[str],
) -> Outcome:
    compiled = setup.compiled
    rows = setup.rows
    tables = {("unconstrained", split): count_model(unconstrained, compiled, rows[split]) for split in rows}
    for split in rows:
        tables["stochastic", split] = ensemble.expected(
            count_members(ensemble.members, compiled, rows[split])
        )
    tables |= {
        (key, split): count_model(models[key], compiled, rows[split]) for key in models for split in rows
    }
    # Snapshots that a search picked on the validation rows are not independent of them.
    unseen = None if any(setup.config["search"].values()) else rows["val"]
    on_test = {key: tables[key, "test"] for key in models}
    return Outcome(
        **vars(setup),
        name=name,
        ensemble=ensemble,
        unconstrained=unconstrained,
        models=models,
        tables=tables,
        results=_results(setup, tables, {"unconstrained": unconstrained} | models),
        frontier=_frontier(setup, trained.pool),
        history=trained.history,
        certificate=certify(
            compiled, models, rows["test"], ensemble=ensemble, validation=unseen, tables=on_test
        ),
        notes=notes,
    )


def _results(setup: Setup, tables: Tables, models: Models) -> pd.DataFrame:
    """One row for each method and split. Orderliness is measured on the test rows only."""
    compiled = setup.compiled
    figures = {key: compiled.figures(compiled.terms(table)) for key, table in tables.items()}
    neighbours = Neighbours(setup.rows["test"], setup.dataset.splits["test"].x.shape[1])
    constrained = torch.isin(torch.arange(len(compiled.rates)), compiled.limits.index)
    records = []
    for (method, split), own in figures.items():
        reference = figures["stochastic", split]
        drifts = (own.rates - reference.rates)[constrained].abs().nan_to_num(0.0).tolist()
        measured = split == "test" and method in models
        orderliness, agreement = neighbours.orderliness(models[method]) if measured else (math.nan, math.nan)
        rates = dict(zip(map(str, compiled.rates), own.rates.tolist(), strict=True))
        records.append(
            {
                "method": method,
                "split": split,
                "objective": own.objective,
                "violation": own.violation,
                "disparity": own.disparity,
                "drift": max([*drifts, abs(own.objective - reference.objective)]),
                "orderliness": orderliness,
                "agreement": agreement,
            }
            | setup.task.own_figures(rates, setup.dataset)
        )
    return pd.DataFrame(records)


def _frontier(setup: Setup, pool: Pool) -> pd.DataFrame:
    """The best mixture of one training's snapshots at each slack, chosen on the training rows."""
    compiled_problems = {slack: setup.at_slack(slack).compiled for slack in setup.task.frontier_slacks()}
    if not compiled_problems:
        return pd.DataFrame(columns=_FRONTIER_COLUMNS)
    weights = torch.stack([best_mixture(compiled, pool.terms) for compiled in compiled_problems.values()])
    used = weights.amax(0).nonzero()[:, 0]
    members = pool.members.subset(used)
    terms = {"train": pool.terms[used]}
    for split in ("val", "test"):
        terms[split] = setup.compiled.terms(count_members(members, setup.compiled, setup.rows[split]))
    records = []
    for (slack, compiled), mixture in zip(compiled_problems.items(), weights[:, used], strict=True):
        for split in terms:
            own = compiled.figures(mixture @ terms[split])
            records.append(
                (slack, split, own.objective, own.violation, own.disparity, int((mixture > 0).sum()))
            )
    return pd.DataFrame(records, columns=_FRONTIER_COLUMNS)


def outcome_of(setup: Setup, name: str, fitted: Fitted, notes: list[str]) -> Outcome:
    parts = fitted.trained, fitted.ensemble, fitted.unconstrained, fitted.models
    return evaluate(fitted.setup, name, *parts, fitted.notes + notes)
