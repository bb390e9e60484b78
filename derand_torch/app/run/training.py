"""A run from its rows to its outcome, by the steps of `fitting.pipeline`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product

import torch.distributed as dist

from derand_torch.app.run.candidates import Candidates, candidates_for, reference_pool
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import leads
from derand_torch.encoding.labelling import training_of
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting import pipeline
from derand_torch.fitting.calibration import calibrate
from derand_torch.fitting.evaluation import baseline
from derand_torch.fitting.evaluation.results import best_ensemble, frontier, measure
from derand_torch.guarantees.certificate import Data
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.progress import counted, stage
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.saving.reasons import reference_of
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import count_model
from derand_torch.strategies.base import Strategy
from derand_torch.strategies.margins import as_strategies_see

_GROUP_OF = {"lr": "model", "step_size": "solver"}


def fit(setup: Setup, strategies: dict[str, Strategy]) -> Outcome | None:
    """Of a distributed run's processes, only the one that leads goes on after training."""
    grid = _grid(setup)
    with _own_process_group():
        trainings = [candidates_for(_with(setup, point)) for point in grid]
        reference = reference_pool(setup) if setup.is_network else None
    if not leads():
        return None
    best = _best_of(trainings, setup)
    candidates = trainings[best]
    if (slack := setup.config["frontier"]["at"]) is not None:
        setup = setup.at_slack(slack)
    ensemble, found = candidates.weighed_for(setup)
    models = pipeline.derandomize(ensemble, found.data, strategies)
    unconstrained = _unconstrained(setup, reference, found.pool)
    seen, data = as_strategies_see(ensemble, found.data)
    is_smoothed = found.pool.estimate is not None or found.data.counted_rows is not None
    as_seen = data.require_compiled("A run")
    chosen, model = list(models.items())[-1]
    terms = {
        "stochastic": seen.training_terms(),
        chosen: as_seen.terms(count_model(model, as_seen, data.rows)),
    }
    meeting = {name for name, own in terms.items() if as_seen.violation(own) <= 0}

    with stage("Measuring the models"):
        # Scores that the members share are computed once for all the models.
        rows = {split: own.scored(ensemble.members) for split, own in setup.rows.items()}
        training = training_of(setup.dataset.schema, setup.compiled.problem)
        evidence = measure(
            setup.compiled,
            rows,
            ensemble,
            unconstrained,
            models,
            data=data,
            own_figures=setup.task.own_figures,
            validation_is_fresh=not grid[best],
            training=replace(training, skipped_rows=setup.dataset.skipped_rows),
        )
        _add_to_origins(setup, ensemble, models)
    test = rows["test"]
    compared = {"unconstrained": unconstrained, chosen: model}
    return Outcome(
        **vars(setup),
        ensemble=ensemble,
        meet_smoothed=meeting if is_smoothed else set(),
        models=models,
        unconstrained=unconstrained,
        decisions={
            name: test.decisions(model).reshape(len(test), -1)[:, 0] for name, model in compared.items()
        },
        tables=evidence.tables,
        results=evidence.results,
        frontier=frontier(_at_other_slacks(setup, candidates, ensemble), rows),
        history=candidates.history(found),
        certificate=replace(evidence.certificate, data=Data(setup.dataset.name, setup.dataset.digest)),
        searched=grid[best],
    )


def _add_to_origins(setup: Setup, ensemble: Ensemble, models: dict[str, Deterministic]) -> None:
    """What a saved model needs for its scores and reasons, and to know the rows that trained it."""
    splits = setup.dataset.splits
    fingerprints = [split.fingerprints(ensemble.members) for split in splits.values()]
    marks = training_marks(fingerprints + setup.dataset.skipped_fingerprints)
    # A network is surer of its own training rows than it may be of others.
    held_out = setup.rows.get("val", setup.rows["train"])
    references = {}  # most strategies keep the whole ensemble, and these depend on nothing else
    for model in models.values():
        calibrate(model, held_out)
        mixture = model.members, *model.weights.tolist()
        if mixture not in references:
            references[mixture] = reference_of(model, setup.dataset.schema, splits["train"].x)
        model.origin = {**model.origin, **marks, **references[mixture]}


def _at_other_slacks(
    setup: Setup, candidates: Candidates, own: Ensemble
) -> dict[float, tuple[CompiledProblem, Ensemble]]:
    """Each is weighed just as a run with `frontier.at` weighs it."""
    slacks = setup.task.frontier_slacks()
    if setup.task.confidence is not None or not setup.is_network:
        slacks = slacks[::2]  # each takes a search or a bootstrap
    found = {}
    with _quietly():
        for slack in counted("Trying other slacks", slacks):
            other = setup.at_slack(slack)
            ensemble = own if slack == setup.task.slack else candidates.weighed_for(other)[0]
            found[slack] = other.compiled, ensemble
    return found


def _quietly() -> AbstractContextManager[None]:
    """For ensembles that the run only compares with its own."""
    return warnings.catch_warnings(action="ignore", category=DerandWarning)


def _grid(setup: Setup) -> list[dict[str, float]]:
    """The points of `search`; without one, a single point that sets nothing."""
    search = {key: values for key, values in setup.config["search"].items() if values not in (None, [])}
    lists = (values if isinstance(values, list) else [values] for values in search.values())
    grid = [dict(zip(search, point, strict=True)) for point in product(*lists)]
    if len(grid) > 1 and "val" not in setup.rows:
        raise DerandError("search chooses on validation rows, and this run has none. Leave search.* out.")
    return grid


def _best_of(trainings: list[Candidates], setup: Setup) -> int:
    if len(trainings) == 1:
        return 0
    setup = replace(setup, task=replace(setup.task, confidence=None))
    with _quietly():
        ensembles = [each.weighed_for(setup)[0] for each in trainings]
    return best_ensemble(ensembles, setup.compiled, setup.rows["val"])


def _unconstrained(setup: Setup, reference: Pool | None, searched: Pool) -> Deterministic:
    """A network has a `reference` training, and a search begins with the unconstrained member."""
    rows = setup.rows["train"]
    pool = reference or searched
    if not setup.task.has_own_objective():
        return baseline.as_trained(pool, rows, setup.task.calibration(setup.dataset))
    if reference is None:
        return baseline.best_member(pool, setup.compiled)
    problem = setup.task.unconstrained(setup.dataset)
    return baseline.best_member(pool, CompiledProblem(problem, setup.compiled.output, rows.labels))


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
