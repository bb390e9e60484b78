"""A run's training and strategies."""

from dataclasses import dataclass

from derand_torch.app.one_training import Trained
from derand_torch.app.search import leads, train_all
from derand_torch.app.setup import Setup
from derand_torch.fitting.sampling import gather
from derand_torch.guarantees.confidence import tighten
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.review import review
from derand_torch.strategies.base import FitData, Strategy, single

__all__ = ["Fitted", "fit", "leads"]


@dataclass
class Fitted:
    setup: Setup
    problem: Problem
    trained: Trained
    ensemble: Ensemble
    unconstrained: Deterministic
    models: dict[str, Deterministic]
    searched: dict[str, float]
    notes: list[str]


def fit(setup: Setup, strategies: dict[str, Strategy]) -> Fitted:
    trained, reference, searched = train_all(setup)
    ensemble = trained.ensemble
    if setup.config["frontier"]["at"] is not None:
        setup = setup.at_slack(setup.config["frontier"]["at"])
        ensemble = Ensemble.of(trained.pool, best_mixture(setup.compiled, trained.pool.terms))
    if setup.task.confidence is not None:
        ensemble = tighten(trained.pool, setup.compiled, setup.rows["val"], setup.task.confidence)
    sample = gather(setup.rows["train"], by_label=not setup.task.is_regression())
    data = FitData(sample, setup.compiled, lambda: setup.rows["val"])
    models = {key: each.fit(ensemble, data) for key, each in strategies.items()}
    notes = review(ensemble, setup.compiled, sample.labels)
    problem = setup.compiled.problem
    return Fitted(setup, problem, trained, ensemble, single(reference, 0), models, searched, notes)
