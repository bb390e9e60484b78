"""How a sweep ends: its comparison, a link to its runs, and every job that went wrong."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from derand_torch.app.commands.audit import FLAGGED
from derand_torch.app.report.dashboard import DEFAULT_PORT, HOST, save_sweep_page
from derand_torch.app.tracking_uri import tracking_uri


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
    from derand_torch.app.report import comparison, tracked
    from derand_torch.app.tracking import connect, reaching

    runs = tracked.Store(None).finished(sweep)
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
