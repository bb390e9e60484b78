"""How a sweep ends: its comparison, a link to its runs, and every job that went wrong."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from derand_torch.app.cli import FLAGGED
from derand_torch.app.tracking.dashboard import DEFAULT_PORT, HOST, save_sweep_page
from derand_torch.app.tracking.store import tracking_uri


@dataclass
class Receipt:
    """What became of one job. Launchers run jobs in other processes, so it comes back as a file."""

    sweep: str
    number: int
    overrides: list[str]
    error: str | None = None
    flagged: list[str] = field(default_factory=list)  # the reasons of fail_on that apply

    def leave_in(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.number}.json").write_text(json.dumps(asdict(self)), encoding="utf-8")


def conclude(folder: Path) -> int:
    """Print the end of the sweep whose receipts are in `folder`, if any are, and return the exit code."""
    receipts = [Receipt(**json.loads(file.read_bytes())) for file in folder.glob("*.json")]
    receipts.sort(key=lambda receipt: receipt.number)
    failed = [receipt for receipt in receipts if receipt.error]
    flagged = [receipt for receipt in receipts if receipt.flagged]
    try:
        if len(failed) < len(receipts):
            _show_comparison(receipts[0].sweep)
    finally:
        for receipt in flagged:
            print(f"{_label(receipt, receipts)}: {flagged_for(receipt.flagged)}", file=sys.stderr)
        if failed:
            print(f"Error: {len(failed)} of {len(receipts)} jobs failed.", file=sys.stderr)
        for receipt in failed:
            print(f"{_label(receipt, receipts)}: {receipt.error}", file=sys.stderr)
    if failed:
        return 1
    return FLAGGED if flagged else 0


def flagged_for(reasons: list[str]) -> str:
    return f"The run is written, and fail_on flags it as {' and '.join(reasons)}."


def _label(receipt: Receipt, receipts: list[Receipt]) -> str:
    """The job's number, and the overrides that set it apart."""
    own = [each for each in receipt.overrides if not all(each in other.overrides for other in receipts)]
    return " ".join([f"Job {receipt.number}", *(each.lstrip("+") for each in own)])


def _show_comparison(sweep: str) -> None:
    from derand_torch.app.tracking import comparison
    from derand_torch.app.tracking.store import connect, reaching

    runs = comparison.Store(None).finished(sweep)
    groups = comparison.Groups(runs, "test")
    print(groups.tables(sweep))
    if tracking_uri().startswith(("http:", "https:")):
        address = tracking_uri(shown=True).rstrip("/")
        print("\nIts runs in MLflow:")
    else:
        address = f"http://{HOST}:{DEFAULT_PORT}"
        print("\nIts runs in MLflow, once `derand ui` is running:")
    for experiment in sorted({run.info.experiment_id for run in runs}):
        with reaching("The sweep's runs are finished, and `derand compare` shows them."):
            print(address + save_sweep_page(connect(), experiment, sweep, groups.settings), flush=True)


if TYPE_CHECKING:
    from derand_torch.app.run.outcome import Outcome

PENALTY = 10  # a violation of 0.001 costs as much as 0.01 of the objective


def figure_of(outcome: "Outcome") -> float:
    """The shipped model's objective on the validation rows, plus the penalty. Lower is better."""
    if "val" not in outcome.rows:
        return math.inf
    figures = outcome.figures(outcome.chosen, "val")
    objective = -figures.objective if outcome.compiled.problem.maximize else figures.objective
    figure = objective + (PENALTY * figures.violation if figures.violation > 0 else 0)
    return math.inf if math.isnan(figure) else figure


def leave_trial(folder: Path, number: int, figure: float, overrides: list[str]) -> None:
    """Launchers run jobs in other processes, so it comes back as a file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{number}.trial").write_text(json.dumps([figure, number, overrides]), encoding="utf-8")


def best_trial(folder: Path) -> str | None:
    trials = [json.loads(file.read_bytes()) for file in folder.glob("*.trial")]
    if not trials or math.isinf(min(trials)[0]):
        return None
    figure, number, overrides = min(trials)
    own = [each.lstrip("+") for each in overrides if not all(each in others for _, _, others in trials)]
    return (
        f"Best of {len(trials)} trials: job {number}, {' '.join(own)}. Its objective on the validation rows "
        f"(negated if maximised) plus {PENALTY} times its violation is {figure:.4f}."
    )
