"""One run from its config: data, training, strategies, evidence."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from derand_torch.app.output import folder
from derand_torch.app.output.console import say, show_dataset, show_outcome
from derand_torch.app.output.files import config_text, planned_files, write_files
from derand_torch.app.run.outcome import Outcome, outcome_of
from derand_torch.app.run.setup import Setup
from derand_torch.app.run.training import Fitted, fit
from derand_torch.app.settings.config import (
    OUTPUTS,
    Config,
    build_strategies,
    find_in_working_folder,
    has_own,
    leads,
)
from derand_torch.app.sweep import figure_of
from derand_torch.app.tracking.recording import Run
from derand_torch.app.tracking.store import tracking_uri
from derand_torch.atomic import scratch_in
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.strategies.base import check_name

_FAILURES: dict[str, Callable[[Outcome], bool]] = {
    "unmet": lambda outcome: bool(outcome.unmet(outcome.chosen)),
    "fails": lambda outcome: outcome.certificate.verdict(outcome.chosen) == "fails",
    "unproven": lambda outcome: outcome.certificate.verdict(outcome.chosen) != "holds",
}


@dataclass(frozen=True)
class Place:
    """A run's position in a sweep, if it is in one."""

    sweep: str | None = None
    number: int | None = None
    is_tuning: bool = False  # whether the sweeper chooses by the jobs' figures


@dataclass(frozen=True)
class Ending:
    flagged: list[str] = field(default_factory=list)  # the reasons of `fail_on` that apply
    figure: float = math.inf  # for a tuning sweeper


def run_once(config: Config, place: Place) -> Ending:
    fail_on = _fail_on(config)
    if any(has_own(config, group) for group in ("model", "dataset", "strategy")):
        find_in_working_folder()
    if has_own(config, "model"):
        config = config | {"cache": False}  # the cache cannot tell when the user's code has changed
    strategies = build_strategies(config)
    for own_name in strategies:
        check_name(own_name)
    strategy = next(iter(strategies)) if len(strategies) == 1 else "all"
    out = None if config["out"] is None else Path(str(config["out"])).expanduser()
    if out is not None and place.sweep:
        out /= f"{place.number}-{strategy}-seed{config['seed']}"
    if out is not None and leads():
        folder.check(out, planned_files(strategies), config_text(config), config["overwrite"])
    with _collecting_warnings() as notes:
        setup = Setup.of(config)
        if place.is_tuning and "val" not in setup.rows:
            raise DerandError("Tuning chooses on validation rows, and this run has none. See dataset.split.")
        if not leads():
            fit(setup, strategies)
            return Ending()
        dataset = setup.dataset
        task = setup.task
        dataset.notes += notes()
        show_dataset(
            dataset, with_columns=config["dataset"]["name"] == "table" or "_target_" in config["dataset"]
        )
        name = re.sub(r"[^\w.-]+", "_", f"{strategy}-seed{config['seed']}-{dataset.name[:60]}-{task.name}")
        tags = {"dataset": dataset.name, "task": task.name, "strategy": strategy, "seed": str(config["seed"])}
        tags |= {"sweep": place.sweep} if place.sweep else {}
        params = config | {"strategy": {"name": strategy} | config.get("strategy", {})}

        with Run(str(config["tracking"]["experiment"]), name, params, tags) as run:
            fitted = fit(setup, strategies)
            if searched := fitted.searched:
                say(f"Chosen on the validation rows: {', '.join(f'{k}={v}' for k, v in searched.items())}")
            outcome = outcome_of(setup, name, fitted, notes())
            deliver(outcome, fitted, out, run)
    say(f"MLflow: run {name} ({run.id}) in {tracking_uri(shown=True)}; open it with `derand ui`\n")
    return Ending([reason for reason in fail_on if _FAILURES[reason](outcome)], figure_of(outcome))


def deliver(outcome: Outcome, fitted: Fitted, out: Path | None, run: Run) -> None:
    """Write the run's files apart from all others, then copy them to `out` and to MLflow."""
    try:
        with scratch_in(OUTPUTS) as files:
            write_files(files, outcome, fitted.problem)
            if out is None:
                out = folder.publish_as_new(files, outcome.name)
            else:
                folder.publish(files, out, outcome.config["overwrite"])
            show_outcome(outcome, out)
            tags = {f"searched.{key}": str(value) for key, value in fitted.searched.items()}
            run.finish(outcome, files, out, tags)
        folder.mark_finished(out)
    except BrokenPipeError:
        raise  # the output's reader has left, which is no fault of the disk
    except OSError as error:
        raise DerandError(
            f"Writing the run's files failed: {error}. Put that right, and run the same command again."
        ) from error


def _fail_on(config: Config) -> list[str]:
    given = config.get("fail_on") or []
    reasons = given if isinstance(given, list) else [given]
    for reason in reasons:
        if str(reason) not in _FAILURES:
            raise DerandError(f"fail_on has no reason {reason!r}. {nearest(reason, _FAILURES)}")
    return reasons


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
