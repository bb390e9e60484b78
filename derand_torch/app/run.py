"""One run from its config: data, training, strategies, evidence."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from derand_torch.app import folder
from derand_torch.app.console import say, show_dataset, show_outcome
from derand_torch.app.evaluation import evaluate
from derand_torch.app.search import leads, train_all
from derand_torch.app.settings import Config, build_strategies
from derand_torch.app.setup import Setup
from derand_torch.app.store import tracking_uri
from derand_torch.app.tracking import Run
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.confidence import tighten
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.review import review
from derand_torch.strategies.base import Evidence, single
from derand_torch.training.sampling import gather


@dataclass(frozen=True)
class Place:
    """A run's position in a sweep, if it is in one."""

    sweep: str | None = None
    number: int | None = None


def run_once(config: Config, place: Place) -> None:
    strategies = build_strategies(config)
    strategy = next(iter(strategies)) if len(strategies) == 1 else "all"
    out = None if config["out"] is None else Path(str(config["out"])).expanduser()
    if out is not None and place.sweep:
        out /= f"{place.number}-{strategy}-seed{config['seed']}"
    folder.check_free(out, config["overwrite"])
    with _collecting_warnings() as notes:
        setup = Setup.of(config)
        if not leads():
            train_all(setup)
            return
        dataset, task = setup.dataset, setup.task
        dataset.notes += notes()
        show_dataset(dataset, with_columns=config["dataset"]["name"] == "table")
        name = re.sub(r"[^\w.-]+", "_", f"{strategy}-seed{config['seed']}-{dataset.name[:60]}-{task.name}")
        tags = {"dataset": dataset.name, "task": task.name, "strategy": strategy, "seed": str(config["seed"])}
        tags |= {"sweep": place.sweep} if place.sweep else {}
        params = config | {"strategy": {"name": strategy} | config.get("strategy", {})}

        with Run(str(config["tracking"]["experiment"]), name, params, tags) as run:
            trained, reference, searched = train_all(setup)
            if searched:
                say(f"Chosen on the validation rows: {', '.join(f'{k}={v}' for k, v in searched.items())}")
            if config["frontier"]["at"] is not None:
                setup = setup.at_slack(config["frontier"]["at"])
            ensemble = _reweighed(setup, trained.pool) or trained.ensemble
            sample = gather(setup.rows["train"], by_label=not task.is_regression())
            evidence = Evidence(sample, setup.program, lambda: setup.rows["val"])
            models = {key: each.fit(ensemble, evidence) for key, each in strategies.items()}
            with _writing("Make room, and run the same command again."):
                out = folder.claim(out, name, config["overwrite"])
                folder.write_models(out, models, dataset, setup.program.problem)

            doubts = review(ensemble, setup.program, sample.labels) + notes()
            outcome = evaluate(setup, name, trained, ensemble, single(reference, 0), models, doubts)
            with _writing(f"The models are safe in {out / 'models'}."):
                folder.write_evidence(out, outcome)
            show_outcome(outcome, out)
            run.finish(outcome, out, {f"searched.{key}": str(value) for key, value in searched.items()})
    say(f"MLflow: run {name} ({run.id}) in {tracking_uri(shown=True)}; open it with `derand ui`\n")


def _reweighed(setup: Setup, pool: Pool) -> Ensemble | None:
    """Another mixture than the one that training ended with, if the settings ask for one."""
    if setup.task.confidence is not None:
        return tighten(pool, setup.program, setup.rows["val"], setup.task.confidence)
    if setup.config["frontier"]["at"] is not None:
        return Ensemble.of(pool, best_mixture(setup.program, pool.terms))
    return None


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
