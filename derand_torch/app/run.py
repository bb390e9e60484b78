"""One run from its config: data, training, strategies, evidence."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist

from derand_torch.app import evaluation, folder
from derand_torch.app.cache import cached
from derand_torch.app.console import say, show_dataset, show_outcome
from derand_torch.app.fitting import Trained, train, train_unconstrained
from derand_torch.app.outcome import Outcome
from derand_torch.app.settings import Config, build_dataset, build_strategies, build_task
from derand_torch.app.store import tracking_uri
from derand_torch.app.tasks import Task
from derand_torch.app.tracking import Run
from derand_torch.data.prepare import Dataset
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.certificate import certify
from derand_torch.guarantees.confidence import tighten
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import to_json
from derand_torch.rates.program import Program
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.review import review
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import Evidence, single
from derand_torch.strategies.best_iterate import best_index
from derand_torch.training.sampling import gather


@dataclass(frozen=True)
class Place:
    """A run's position in a sweep, if it is in one."""

    sweep: str | None = None
    number: int | None = None


def run_once(config: Config, place: Place) -> None:
    task, strategies = build_task(config), build_strategies(config)
    strategy = next(iter(strategies)) if len(strategies) == 1 else "all"
    out = None if config["out"] is None else Path(str(config["out"])).expanduser()
    if out is not None and place.sweep:
        out /= f"{place.number}-{strategy}-seed{config['seed']}"
    folder.check_free(out, config["overwrite"])
    with _collecting_warnings() as notes:
        dataset = build_dataset(config, task)
        dataset.notes += notes()
        rows = {
            name: Rows([Inputs((split.x,))], Labels(split.y, split.attributes, split.key))
            for name, split in dataset.splits.items()
        }
        program = Program.of(task.problem(dataset), task.width(dataset), rows["train"].labels)
        if any(
            os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
        ):
            _train_all(config, task, dataset, program, rows, leads=False)
            return

        name = re.sub(r"[^\w.-]+", "_", f"{dataset.name}-{task.name}-{strategy}-seed{config['seed']}")
        tags = {"dataset": dataset.name, "task": task.name, "strategy": strategy, "seed": str(config["seed"])}
        tags |= {"sweep": place.sweep} if place.sweep else {}
        show_dataset(dataset, with_columns=config["dataset"]["name"] == "table")
        params = config | {"strategy": {"name": strategy} | config.get("strategy", {})}
        with Run(str(config["tracking"]["experiment"]), name, params, tags) as run:
            trained, reference = _train_all(config, task, dataset, program, rows, leads=True)
            sample = gather(rows["train"], by_label=not task.is_regression())
            if (slack := config["frontier"]["at"]) is not None:
                if not task.frontier_slacks():
                    raise DerandError(f"task={task.name} has no constraints, so it has no frontier.")
                task = replace(task, slack=slack)
                program = Program.of(task.problem(dataset), task.width(dataset), sample.labels)
                trained.weights = best_mixture(program, trained.pool.terms)
            ensemble = trained.ensemble
            if task.confidence is not None:
                ensemble = tighten(trained.pool, program, rows["val"], task.confidence)
            evidence = Evidence(sample, program, lambda: rows["val"])
            models = {key: each.fit(ensemble, evidence) for key, each in strategies.items()}

            with _writing("Training is cached: make room, and run the same command again."):
                out = folder.claim(out, name, config["overwrite"])
                folder.write_models(out, models, dataset, program.problem)
            unconstrained = single(reference, 0)
            tables = evaluation.count_all(program, unconstrained, ensemble, models, rows)
            on_test = {key: tables[key, "test"] for key in models}
            outcome = Outcome(
                name=name,
                config=config,
                task=task,
                dataset=dataset,
                program=program,
                rows=rows,
                ensemble=ensemble,
                unconstrained=unconstrained,
                models=models,
                tables=tables,
                results=evaluation.results(
                    task, dataset, program, tables, {"unconstrained": unconstrained} | models, rows["test"]
                ),
                frontier=evaluation.frontier(task, dataset, program, trained.pool, rows),
                history=trained.history,
                certificate=certify(
                    program, models, rows["test"], ensemble=ensemble, validation=rows["val"], tables=on_test
                ),
                notes=review(ensemble, program, sample.labels) + notes(),
            )
            with _writing(f"The models are safe in {out / 'models'}."):
                folder.write_evidence(out, outcome, config)
            show_outcome(outcome, out)
            run.finish(outcome, out)
    say(f"MLflow: run {name} ({run.id}) in {tracking_uri(shown=True)}; open it with `derand ui`\n")


def _train_all(
    config: Config, task: Task, dataset: Dataset, program: Program, rows: dict[str, Rows], leads: bool
) -> tuple[Trained, Members]:
    """The constrained training, at the step sizes that do best on validation, and the reference."""

    def at(lr: float | None, step_size: float | None) -> Config:
        chosen = {"model": {"lr": lr}, "solver": {"step_size": step_size}}
        return config | {
            g: config[g] | {k: v for k, v in new.items() if v is not None} for g, new in chosen.items()
        }

    def constrained(settings: Config) -> Trained:
        about = [dataset.digest, to_json(program.problem), settings["solver"]]
        fit = lambda checkpoint: train(settings, dataset, program, rows["train"], checkpoint).to_tree()  # noqa: E731
        return Trained.from_tree(cached(settings, about, fit, leads=leads))

    def on_validation(ensemble: Ensemble) -> torch.Tensor:
        return program.terms(ensemble.expected(count_members(ensemble.members, program, rows["val"])))

    search = {
        key: values if isinstance(values, list) else [values] for key, values in config["search"].items()
    }
    grid = [at(*point) for point in product(search["lr"], search["step_size"])]
    with _one_process_group():
        candidates, best = [constrained(settings) for settings in grid], 0
        if len(grid) > 1:
            terms = torch.stack([on_validation(candidate.ensemble) for candidate in candidates])
            best = best_index(program.loss(terms), program.violation(terms))
            lr, step_size = grid[best]["model"]["lr"], grid[best]["solver"].get("step_size")
            warnings.warn(
                f"The search chose lr={lr} and step_size={step_size} on the validation rows.",
                DerandWarning,
                1,
            )
        about = [dataset.digest, dataset.protected, to_json(task.unconstrained()), config["task"].get("fprs")]
        reference = cached(
            config,
            about,
            lambda path: train_unconstrained(config, dataset, task, rows["train"], path),
            leads=leads,
        )
    return candidates[best], reference


@contextmanager
def _one_process_group() -> Iterator[None]:
    """Undo what a distributed training leaves behind, so that the next job of a sweep starts its own."""
    environment = dict(os.environ)
    yield
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)


@contextmanager
def _collecting_warnings() -> Iterator[Callable[[], list[str]]]:
    """Yields a function that hands over our warnings since its last call. Libraries' are dropped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DerandWarning)

        def take() -> list[str]:
            ours = [str(each.message) for each in caught if issubclass(each.category, DerandWarning)]
            caught.clear()
            return list(dict.fromkeys(ours))

        yield take


@contextmanager
def _writing(consequence: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DerandError(f"Writing the run's files failed: {error}. {consequence}") from error
