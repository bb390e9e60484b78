"""A run's trainings. Each goes through the two callbacks, as a user's own script would."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist

from derand_torch.app.run.cache import Entry
from derand_torch.app.run.modules import build_module
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.run.setup import Setup
from derand_torch.app.run.trainer import fit_module
from derand_torch.app.settings.config import leads
from derand_torch.encoding.labelling import training_of
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.calibration import calibrate
from derand_torch.fitting.evaluation import baseline
from derand_torch.fitting.evaluation.results import best_ensemble, frontier, measure
from derand_torch.guarantees.certificate import Data
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.progress import stage
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.problem import to_json
from derand_torch.saving.reasons import reference_of
from derand_torch.solvers.column_generation import rounds
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import Strategy
from derand_torch.strategies.margins import as_strategies_see
from derand_torch.training.derandomize import Derandomize
from derand_torch.training.lagrangian import Lagrangian, outcome_of
from derand_torch.training.searching import Searching

_STEPS_PER_ROUND = 5
_PROXY_STEPS = 2000
_REFERENCE_STEPS = 60
_GROUP_OF = {"lr": "model", "step_size": "solver"}


def fit(setup: Setup, strategies: dict[str, Strategy]) -> Outcome | None:
    """Of a distributed run's processes, only the one that leads goes on to measure."""
    with _own_process_group(), ExitStack() as entries:
        searched = _search(setup, entries)
        trained_as = _with(setup, searched)
        weighed_as = trained_as
        if (slack := setup.config["frontier"]["at"]) is not None:
            _rehearse(trained_as, entries)
            weighed_as = trained_as.at_slack(slack)
        post = Derandomize(**strategies)
        lagrangian = _train(weighed_as, _entry(trained_as, entries), setup.task.confidence, post)
        assert lagrangian.ensemble is not None
        unconstrained = _unconstrained(setup, lagrangian.ensemble.to_cpu(), entries)
    if not leads():
        return None
    models = {name: model.cpu() for name, model in post.models.items()}
    return _measured(replace(weighed_as, config=setup.config), lagrangian, unconstrained, models, searched)


@stage("Measuring the models")
def _measured(
    setup: Setup,
    lagrangian: Lagrangian,
    unconstrained: Deterministic,
    models: dict[str, Deterministic],
    searched: dict[str, float],
) -> Outcome:
    ensemble, data = outcome_of(lagrangian)
    _, data = as_strategies_see(ensemble, data)
    # Scores that the members share are computed once for all the models.
    rows = {split: own.scored(ensemble.members) for split, own in setup.rows.items()}
    training = training_of(setup.dataset.schema, setup.compiled.problem)
    evidence = measure(
        setup.compiled,
        rows,
        ensemble,
        unconstrained,
        models,
        data=replace(data, rows=_on_cpu(data.rows)),
        own_figures=setup.task.own_figures,
        validation_is_fresh=not searched,
        training=replace(training, skipped_rows=setup.dataset.skipped_rows),
    )
    _add_to_origins(setup, ensemble, models)
    by_slack = {slack: setup.at_slack(slack).compiled for slack in setup.task.frontier_slacks()}
    test = rows["test"]
    compared = dict([("unconstrained", unconstrained), list(models.items())[-1]])
    assert ensemble.pool is not None
    return Outcome(
        **vars(setup),
        ensemble=ensemble,
        models=models,
        decisions={
            name: test.decisions(model).reshape(len(test), -1)[:, 0] for name, model in compared.items()
        },
        tables=evidence.tables,
        results=evidence.results,
        frontier=frontier(by_slack, rows, ensemble.pool),
        history=lagrangian.history,
        certificate=replace(evidence.certificate, data=Data(setup.dataset.name, setup.dataset.digest)),
        searched=searched,
    )


def _add_to_origins(setup: Setup, ensemble: Ensemble, models: dict[str, Deterministic]) -> None:
    """What a saved model needs for its scores and reasons, and to know the rows that trained it."""
    splits = setup.dataset.splits
    marks = training_marks([split.fingerprints(ensemble.members) for split in splits.values()])
    # A network is surer of its own training rows than it may be of others.
    held_out = setup.rows.get("val", setup.rows["train"])
    references = {}  # most strategies keep the whole ensemble, and these depend on nothing else
    for model in models.values():
        calibrate(model, held_out)
        mixture = model.members, *model.weights.tolist()
        if mixture not in references:
            references[mixture] = reference_of(model, setup.dataset.schema, splits["train"].x)
        model.origin = {**model.origin, **marks, **references[mixture]}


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
