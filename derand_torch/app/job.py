"""One run from its config: data, training, strategies, evidence."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from derand_torch.app.output import folder
from derand_torch.app.output.console import say, show_dataset, show_outcome
from derand_torch.app.output.files import config_text, planned_files, write_files
from derand_torch.app.run.distilling import for_table
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.run.setup import Setup
from derand_torch.app.run.training import fit
from derand_torch.app.settings.config import build_strategies, find_in_working_folder, has_own, leads
from derand_torch.app.settings.files import OUTPUTS, Config
from derand_torch.app.sweep import PENALTY, Job
from derand_torch.app.tracking.recording import Run
from derand_torch.app.tracking.store import tracking_uri
from derand_torch.atomic import scratch_in
from derand_torch.errors import DerandError, DerandWarning, nearest

_FAILURES: dict[str, Callable[[Outcome], bool]] = {
    "unmet": lambda outcome: bool(outcome.unmet(outcome.chosen)),
    "fails": lambda outcome: outcome.certificate.strategies[outcome.chosen].is_broken,
    "unproven": lambda outcome: outcome.certificate.verdict(outcome.chosen) != "holds",
}


def run_once(config: Config, job: Job) -> Job:
    """The `job`, with what became of it."""
    fail_on = _fail_on(config)
    if any(has_own(config, group) for group in ("model", "dataset", "strategy")):
        find_in_working_folder()
    if has_own(config, "model"):
        config = config | {"cache": False}  # the cache cannot tell when the user's code has changed
    strategies = build_strategies(config)
    strategy = next(iter(strategies)) if len(strategies) == 1 else "all"
    out = None if config["out"] is None else Path(str(config["out"])).expanduser()
    if out is not None and job.sweep:
        out /= f"{job.number}-{strategy}-seed{config['seed']}"
    if out is not None and leads():
        folder.check(out, planned_files(strategies), config_text(config), config["overwrite"])
    with _collecting_warnings() as notes:
        setup = Setup.of(config)
        if job.is_trial and "val" not in setup.rows:
            raise DerandError("Tuning chooses on validation rows, and this run has none. See dataset.split.")
        strategies = for_table(strategies, setup)
        if not leads():
            fit(setup, strategies)
            return job
        setup.dataset.notes += notes()
        show_dataset(setup)
        with Run(setup, strategy, job.sweep) as run:
            outcome = fit(setup, strategies)
            assert outcome is not None
            deliver(replace(outcome, notes=notes()), out, run)
    say(f"MLflow: run {run.name} ({run.id}) in {tracking_uri(shown=True)}; open it with `derand ui`\n")
    flagged = [reason for reason in fail_on if _FAILURES[reason](outcome)]
    return replace(job, flagged=flagged, figure=_figure(outcome))


def deliver(outcome: Outcome, out: Path | None, run: Run) -> None:
    """Write the run's files apart from all others, then copy them to `out` and to MLflow."""
    try:
        with scratch_in(OUTPUTS) as files:
            write_files(files, outcome, run.name)
            if out is None:
                out = folder.publish_as_new(files, run.name)
            else:
                folder.publish(files, out, outcome.config["overwrite"])
            show_outcome(outcome, out)
            run.finish(outcome, files, out)
        folder.mark_finished(out)
    except BrokenPipeError:
        raise  # the output's reader has left, which is no fault of the disk
    except OSError as error:
        raise DerandError(
            f"Writing the run's files failed: {error}. Put that right, and run the same command again."
        ) from error


def _figure(outcome: Outcome) -> float:
    """For a tuning sweeper: the objective on the validation rows, plus the penalty. Lower is better."""
    if "val" not in outcome.rows:
        return math.inf
    figures = outcome.figures(outcome.chosen, "val")
    objective = -figures.objective if outcome.compiled.problem.maximize else figures.objective
    figure = objective + (PENALTY * figures.violation if figures.violation > 0 else 0)
    return math.inf if math.isnan(figure) else figure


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
