"""One run from its config: data, training, strategies, evidence."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from derand_torch.app import run_folder
from derand_torch.app.console import say, show_dataset, show_outcome
from derand_torch.app.evaluation import outcome_of
from derand_torch.app.settings import Config, build_strategies
from derand_torch.app.setup import Setup
from derand_torch.app.tracking import Run
from derand_torch.app.tracking_uri import tracking_uri
from derand_torch.app.training import fit, leads
from derand_torch.errors import DerandError, DerandWarning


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
    run_folder.check_free(out, config["overwrite"])
    with _collecting_warnings() as notes:
        setup = Setup.of(config)
        if not leads():
            fit(setup, strategies)
            return
        dataset = setup.dataset
        task = setup.task
        dataset.notes += notes()
        show_dataset(dataset, with_columns=config["dataset"]["name"] == "table")
        name = re.sub(r"[^\w.-]+", "_", f"{strategy}-seed{config['seed']}-{dataset.name[:60]}-{task.name}")
        tags = {"dataset": dataset.name, "task": task.name, "strategy": strategy, "seed": str(config["seed"])}
        tags |= {"sweep": place.sweep} if place.sweep else {}
        params = config | {"strategy": {"name": strategy} | config.get("strategy", {})}

        with Run(str(config["tracking"]["experiment"]), name, params, tags) as run:
            fitted = fit(setup, strategies)
            if searched := fitted.searched:
                say(f"Chosen on the validation rows: {', '.join(f'{k}={v}' for k, v in searched.items())}")
            with _writing("Make room, and run the same command again."):
                out = run_folder.claim(out, name, config["overwrite"])
                run_folder.write_models(out, fitted.models, dataset, fitted.problem)

            outcome = outcome_of(setup, name, fitted, notes())
            with _writing(f"The models are safe in {out / 'models'}."):
                run_folder.write_evidence(out, outcome)
            show_outcome(outcome, out)
            run.finish(outcome, out, {f"searched.{key}": str(value) for key, value in searched.items()})
    say(f"MLflow: run {name} ({run.id}) in {tracking_uri(shown=True)}; open it with `derand ui`\n")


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
