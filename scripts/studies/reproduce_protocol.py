"""One run of the paper's protocol: `+experiment=paper`, with its 16 trainings taken side by side."""

import warnings
from collections.abc import Sequence

import pandas as pd
from common import setup_of
from reproduce_grid import Training, train_grid

from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import build_strategies
from derand_torch.errors import DerandWarning
from derand_torch.fitting import pipeline
from derand_torch.fitting.evaluation.results import best_ensemble
from derand_torch.guarantees.drift import drift_between
from derand_torch.kernels.members import Members
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members, count_model

_STRATEGIES = ("threshold", "hashing", "varbin", "best_iterate", "balanced", "auto")


def run_protocol(overrides: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The results of each method, and those of each pair of step sizes."""
    setup = setup_of(*overrides)
    compiled, train = setup.compiled, setup.rows["train"]
    trainings = train_grid(setup)
    ensembles = [_shrunk(setup, training) for training in trainings]
    best = best_ensemble(ensembles, compiled, setup.rows["val"])
    grid = pd.DataFrame(
        {
            "lr": [training.lr for training in trainings],
            "step_size": [training.step_size for training in trainings],
            "violation": [compiled.violation(each.training_terms()).item() for each in ensembles],
            "chosen": [index == best for index in range(len(trainings))],
        }
    )

    # As in any training, the snapshots are counted again once they are frozen.
    members = _members(setup, trainings[best], range(len(trainings[best].terms)))
    pool = Pool.of(members, compiled.terms(count_members(members, compiled, train)))
    data = pipeline.prepare(compiled.problem, compiled.output.width, train, lambda: setup.rows["val"])
    strategies = build_strategies(setup.config)
    with warnings.catch_warnings(action="ignore", category=DerandWarning):
        ensemble = pipeline.weigh(pool, data)
        models = pipeline.derandomize(ensemble, data, {name: strategies[name] for name in _STRATEGIES})

    records = []
    for split, rows in setup.rows.items():
        expected = compiled.terms(ensemble.expected(count_members(ensemble.members, compiled, rows)))
        counted = {name: compiled.terms(count_model(model, compiled, rows)) for name, model in models.items()}
        for method, terms in ({"stochastic": expected} | counted).items():
            figures = compiled.figures(terms)
            record = {"method": method, "split": split, "members": len(ensemble.weights)}
            record |= {name: getattr(figures, name) for name in ("objective", "violation", "disparity")}
            record["drift"] = drift_between(compiled, terms, expected).item()
            records.append(record | setup.task.own_figures(compiled, figures))
    return pd.DataFrame(records), grid


def _shrunk(setup: Setup, training: Training) -> Ensemble:
    """Only the snapshots that the best mixture uses are frozen."""
    weights = best_mixture(setup.compiled, training.terms)
    used = weights.nonzero()[:, 0]
    pool = Pool.of(_members(setup, training, used.tolist()), training.terms[used])
    return Ensemble.of(pool, weights[used])


def _members(setup: Setup, training: Training, snapshots: Sequence[int]) -> Members:
    networks = [training.network(snapshot) for snapshot in snapshots]
    return Members.of(networks, setup.compiled.output, setup.rows["train"].widest())
