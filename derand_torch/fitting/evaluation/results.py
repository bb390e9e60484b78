"""Measures models on each split. The stochastic model's figures are exact expectations."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from derand_torch.guarantees.caveats import Training
from derand_torch.guarantees.certificate import Certificate, certify_with_drift
from derand_torch.guarantees.drift import drift_between
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_members, count_model
from derand_torch.strategies.base import FitData
from derand_torch.strategies.best_iterate import best_index
from derand_torch.strategies.orderliness import Neighbours

Models = Mapping[str, Deterministic]
Splits = Mapping[str, Rows]  # "train", "test", and "val" if there is one
Tables = dict[tuple[str, str], Tensor]  # counts, by method and split
OwnFigures = Callable[[CompiledProblem, Figures], dict[str, float]]

_FRONTIER_COLUMNS = ["slack", "split", "objective", "violation", "disparity", "members"]


@dataclass(frozen=True)
class Evidence:
    tables: Tables
    results: pd.DataFrame  # a row for each method and split
    certificate: Certificate


def measure(
    compiled: CompiledProblem,
    splits: Splits,
    ensemble: Ensemble,
    unconstrained: Deterministic,
    models: Models,
    *,
    data: FitData | None,
    own_figures: OwnFigures,
    validation_is_fresh: bool,
    training: Training,
) -> Evidence:
    """`data` is what the strategies saw. `validation_is_fresh` says that no setting was chosen on "val"."""
    tables = {("unconstrained", name): count_model(unconstrained, compiled, splits[name]) for name in splits}
    for split, rows in splits.items():
        tables["stochastic", split] = ensemble.expected(count_members(ensemble.members, compiled, rows))
    for method, model in models.items():
        tables |= {(method, split): count_model(model, compiled, rows) for split, rows in splits.items()}
    neighbours = Neighbours(splits["test"], ensemble.members.grid.width)
    results = _results(compiled, tables, {"unconstrained": unconstrained, **models}, neighbours, own_figures)
    certificate = certify_with_drift(
        compiled,
        dict(models),
        splits["test"],
        ensemble=ensemble,
        data=data,
        training=training,
        validation=splits.get("val") if validation_is_fresh else None,
    )
    return Evidence(tables, results, certificate)


def frontier(by_slack: Mapping[float, tuple[CompiledProblem, Ensemble]], splits: Splits) -> pd.DataFrame:
    """The figures of each slack's ensemble. Those that share a pool are counted in one pass."""
    slacks_of = defaultdict(list)
    for slack, (_, ensemble) in by_slack.items():
        assert ensemble.pool is not None
        slacks_of[ensemble.pool.members].append(slack)
    records = []
    for members, slacks in slacks_of.items():
        weights = torch.stack([by_slack[slack][1].pool_weights() for slack in slacks])
        used = weights.amax(0).nonzero()[:, 0]
        any_slack = by_slack[slacks[0]][0]
        for split, rows in splits.items():
            terms = any_slack.terms(count_members(members.subset(used), any_slack, rows))
            for slack, mixture in zip(slacks, weights[:, used], strict=True):
                own = by_slack[slack][0].figures(mixture @ terms)
                size = int((mixture > 0).sum())
                records.append((slack, split, own.objective, own.violation, own.disparity, size))
    return pd.DataFrame(records, columns=_FRONTIER_COLUMNS).sort_values("slack", kind="stable")


def best_ensemble(ensembles: Sequence[Ensemble], compiled: CompiledProblem, rows: Rows) -> int:
    """The one that ranks best on `rows`, by both the objective and the violation.

    Those that missed the constraints in training compete only if all did: on few rows, chance hides a miss.
    """
    met = [index for index, each in enumerate(ensembles) if compiled.violation(each.training_terms()) <= 0]
    places = met or list(range(len(ensembles)))
    rivals = [ensembles[place] for place in places]
    tables = [each.expected(count_members(each.members, compiled, rows)) for each in rivals]
    terms = compiled.terms(torch.stack(tables))
    return places[best_index(compiled.loss(terms), compiled.violation(terms))]


def _results(
    compiled: CompiledProblem, tables: Tables, models: Models, neighbours: Neighbours, own_figures: OwnFigures
) -> pd.DataFrame:
    """Orderliness is measured on the test rows only."""
    terms = {key: compiled.terms(table) for key, table in tables.items()}
    records = []
    for method, split in terms:
        own = compiled.figures(terms[method, split])
        measured = split == "test" and method in models
        orderliness, agreement = neighbours.orderliness(models[method]) if measured else (math.nan, math.nan)
        record = {
            "method": method,
            "split": split,
            "objective": own.objective,
            "violation": own.violation,
            "disparity": own.disparity,
            "drift": drift_between(compiled, terms[method, split], terms["stochastic", split]).item(),
            "orderliness": orderliness,
            "agreement": agreement,
        }
        records.append(record | own_figures(compiled, own))
    return pd.DataFrame(records)
