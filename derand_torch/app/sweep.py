"""How a sweep ends: its comparison, a link to its runs, every job that went wrong, and its best trial."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from derand_torch.app.cli import FLAGGED
from derand_torch.app.tracking.dashboard import save_sweep_page, where_served
from derand_torch.app.tracking.store import connect, reaching

PENALTY = 10  # to a tuning sweeper, a violation of 0.001 costs as much as 0.01 of the objective


@dataclass
class Job:
    """One run, alone or in a sweep, and what became of it."""

    overrides: list[str]
    sweep: str | None = None
    number: int = 0
    is_trial: bool = False  # whether the sweeper chooses by the jobs' figures, as Optuna's does
    figure: float = math.inf
    flagged: list[str] = field(default_factory=list)  # the reasons of fail_on that apply
    error: str | None = None

    @property
    def why_flagged(self) -> str:
        return f"The run is written, and fail_on flags it as {' and '.join(self.flagged)}."

    def leave_in(self, folder: Path) -> None:
        """Launchers run jobs in other processes, so they come back as files."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.number}.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    def own_overrides(self, jobs: list["Job"]) -> list[str]:
        return [each.lstrip("+") for each in self.overrides if any(each not in job.overrides for job in jobs)]


def conclude(folder: Path) -> int:
    """Print the end of the sweep whose jobs are in `folder`, if any are, and return the exit code."""
    jobs = [Job(**json.loads(file.read_bytes())) for file in folder.glob("*.json")]
    jobs.sort(key=lambda job: job.number)
    failed = [job for job in jobs if job.error]
    flagged = [job for job in jobs if job.flagged]
    try:
        if len(failed) < len(jobs):
            _show_comparison(str(jobs[0].sweep))
            _show_best_trial(jobs)
    finally:
        for job in flagged:
            print(f"{_label(job, jobs)}: {job.why_flagged}", file=sys.stderr)
        if failed:
            print(f"Error: {len(failed)} of {len(jobs)} jobs failed.", file=sys.stderr)
        for job in failed:
            print(f"{_label(job, jobs)}: {job.error}", file=sys.stderr)
    if failed:
        return 1
    return FLAGGED if flagged else 0


def _label(job: Job, jobs: list[Job]) -> str:
    return " ".join([f"Job {job.number}", *job.own_overrides(jobs)])


def _show_comparison(sweep: str) -> None:
    from derand_torch.app.tracking.comparison import Groups, Store  # slow to import, and only for sweeps

    runs = Store(None).finished(sweep)
    groups = Groups(runs, "test")
    print(groups.tables(sweep))
    address, is_running = where_served()
    print(f"\nIts runs in MLflow{'' if is_running else ', once `derand ui` is running'}:")
    for experiment in sorted({run.info.experiment_id for run in runs}):
        with reaching("The sweep's runs are finished, and `derand compare` shows them."):
            print(address + save_sweep_page(connect(), experiment, sweep, groups.settings), flush=True)


def _show_best_trial(jobs: list[Job]) -> None:
    best = min(jobs, key=lambda job: job.figure)
    if best.is_trial and math.isfinite(best.figure):
        print(
            f"\nBest of {len(jobs)} trials: job {best.number}, {' '.join(best.own_overrides(jobs))}. "
            f"Its objective on the validation rows (negated if maximised) plus {PENALTY} times its violation "
            f"is {best.figure:.4f}."
        )
