"""A run's trainings. Each goes through the two callbacks, as a user's own script would."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product

import torch
import torch.distributed as dist

from derand_torch.app.run.cache import Entry
from derand_torch.app.run.modules import build_module
from derand_torch.app.run.setup import Setup
from derand_torch.app.run.trainer import fit_module
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.evaluation import baseline
from derand_torch.fitting.evaluation.results import best_ensemble
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.problem import Problem, to_json
from derand_torch.solvers.column_generation import rounds
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.margins import as_strategies_see
from derand_torch.training.derandomize import Derandomize
from derand_torch.training.lagrangian import Lagrangian, outcome_of
from derand_torch.training.searching import Searching

_STEPS_PER_ROUND = 5
_PROXY_STEPS = 2000
_REFERENCE_STEPS = 60
_GROUP_OF = {"lr": "model", "step_size": "solver"}


@dataclass(frozen=True)
class Fitted:
    setup: Setup  # at the slack that the models were weighed for
    ensemble: Ensemble
    models: dict[str, Deterministic]
    unconstrained: Deterministic
    data: FitData  # as the strategies saw it
    history: list[dict[str, float]]
    searched: dict[str, float]  # the settings that won on the validation rows

    @property
    def problem(self) -> Problem:
        return self.setup.compiled.problem


def fit(setup: Setup, strategies: dict[str, Strategy]) -> Fitted:
    with _own_process_group(), ExitStack() as entries:
        searched = _search(setup, entries)
        trained_as = _with(setup, searched)
        weighed_as = trained_as
        if (slack := setup.config["frontier"]["at"]) is not None:
            _rehearse(trained_as, entries)
            weighed_as = trained_as.at_slack(slack)
        post = Derandomize(**strategies)
        lagrangian = _train(weighed_as, _entry(trained_as, entries), setup.task.confidence, post)
        ensemble, data = outcome_of(lagrangian)
        ensemble = ensemble.to_cpu()
        _, data = as_strategies_see(ensemble, data)
        data = replace(data, rows=_on_cpu(data.rows))
        unconstrained = _unconstrained(setup, ensemble, entries)
    models = {name: model.cpu() for name, model in post.models.items()}
    shown_as = replace(weighed_as, config=setup.config)
    return Fitted(shown_as, ensemble, models, unconstrained, data, lagrangian.history, searched)


def _train(setup: Setup, entry: Entry, confidence: float | None = None, *after: Derandomize) -> Lagrangian:
    solver = dict(setup.config["solver"])
    if solver["name"] == "lp" and not len(setup.compiled.goal):  # a custom objective that is a class mean
        solver = {"name": "frank_wolfe"}
    steps = _PROXY_STEPS if "proxy" in solver["name"] else _STEPS_PER_ROUND * rounds(setup.compiled)
    lagrangian = Lagrangian(
        solver.pop("name"), confidence=confidence, smoothing=bool(setup.task.smoothing), **solver
    )
    torch.manual_seed(setup.config["seed"])
    module = build_module(setup, setup.compiled.problem)
    fit_module(setup, module, lagrangian, after, entry=entry, steps=steps, title="Training")
    return lagrangian


def _rehearse(setup: Setup, entries: ExitStack) -> Ensemble:
    """Train into the cache, for a later fit to resume from. Only that one's doubts are the run's."""
    with warnings.catch_warnings(action="ignore", category=DerandWarning):
        ensemble = _train(setup, _entry(setup, entries)).ensemble
    assert ensemble is not None
    return ensemble.to_cpu()


def _search(setup: Setup, entries: ExitStack) -> dict[str, float]:
    """The point of `search` whose ensemble does best on the validation rows."""
    search = {key: values for key, values in setup.config["search"].items() if values not in (None, [])}
    lists = (values if isinstance(values, list) else [values] for values in search.values())
    grid = [dict(zip(search, point, strict=True)) for point in product(*lists)]
    if len(grid) == 1:
        return grid[0]
    if "val" not in setup.rows:
        raise DerandError("search chooses on validation rows, and this run has none. Leave search.* out.")
    ensembles = [_rehearse(_with(setup, point), entries) for point in grid]
    return grid[best_ensemble(ensembles, setup.compiled, setup.rows["val"])]


def _unconstrained(setup: Setup, ensemble: Ensemble, entries: ExitStack) -> Deterministic:
    """The same kind of model, with the same objective and no constraints."""
    problem = setup.task.unconstrained(setup.dataset)
    rows = setup.rows["train"]
    torch.manual_seed(setup.config["seed"])
    module = build_module(setup, problem)
    pool = ensemble.pool
    compiled = setup.compiled
    if not isinstance(module, Searching):  # a search begins with the unconstrained member
        last_only = Lagrangian("lp", every=2**31)
        entry = Entry(setup, to_json(problem))
        entries.callback(entry.close)
        with warnings.catch_warnings(action="ignore", category=DerandWarning):
            fit_module(setup, module, last_only, entry=entry, steps=_REFERENCE_STEPS, title="Reference")
        assert last_only.ensemble is not None
        pool = last_only.ensemble.to_cpu().pool
        compiled = CompiledProblem(problem, setup.compiled.output, rows.labels)
    assert pool is not None
    if setup.task.has_own_objective():
        return baseline.best_member(pool, compiled)
    return baseline.as_trained(pool, rows, setup.task.calibration(setup.dataset))


def _on_cpu(rows: Rows) -> Rows:
    blocks = [inputs.map(torch.Tensor.cpu) for inputs in rows.blocks]
    return replace(rows, blocks=blocks, labels=rows.labels.map(torch.Tensor.cpu))


def _entry(setup: Setup, entries: ExitStack) -> Entry:
    entry = Entry(setup, [to_json(setup.compiled.problem), setup.config["solver"], setup.task.smoothing])
    entries.callback(entry.close)
    return entry


def _with(setup: Setup, point: dict[str, float]) -> Setup:
    groups = {_GROUP_OF[key]: setup.config[_GROUP_OF[key]] | {key: value} for key, value in point.items()}
    return replace(setup, config=setup.config | groups)


@contextmanager
def _own_process_group() -> Iterator[None]:
    """Undo what a distributed training leaves behind, so that the next job of a sweep starts its own."""
    environment = dict(os.environ)
    yield
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
