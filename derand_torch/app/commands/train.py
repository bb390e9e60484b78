"""`derand train` and `train.py`: the Hydra application."""

import logging
import os
import re
import secrets
import shutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from derand_torch.app.cli import FLAGGED, collect_less_garbage
from derand_torch.app.settings.files import CONF, OUTPUTS, options
from derand_torch.app.settings.interpolation import resolved
from derand_torch.app.settings.overrides import rewrite
from derand_torch.app.settings.quoting import with_plain_keys
from derand_torch.app.sweep import Job, conclude
from derand_torch.errors import DerandError
from derand_torch.progress import stage

_EXPLAINED = (DerandError, OSError, HydraException, OmegaConfBaseException)


def run(arguments: Sequence[str]) -> int:
    started_as = sys.argv
    overrides, flags = rewrite(arguments)
    program = sys.argv[: max(1, len(sys.argv) - len(arguments))]
    one_job = program + [flag for flag in flags if flag not in ("-m", "--multirun")]
    finished = (OUTPUTS / "sweeps" / f".jobs-{secrets.token_hex(8)}").resolve()

    def task(composed: DictConfig) -> float:
        return _job(composed, one_job, finished)

    sys.argv = [sys.argv[0], *overrides, *flags]  # Hydra takes no flag between overrides
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and we choose what to print
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
        return conclude(finished)
    except (HydraException, OmegaConfBaseException) as error:
        raise DerandError(_one_line(error)) from error
    finally:
        sys.argv = started_as
        shutil.rmtree(finished, ignore_errors=True)


def _job(composed: DictConfig, command: list[str], finished: Path) -> float:
    """One run, which `command` and its overrides would start alone. It returns its figure for tuning."""
    state = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(state.overrides.task)  # as typed, with any ${...} unresolved
    # Lightning starts the other processes of a distributed run from sys.argv, and they run this job only.
    sys.argv = [*command, *overrides]
    if state.mode != RunMode.MULTIRUN:
        return _run_alone(composed, Job(overrides))
    is_trial = not state.sweeper._target_.endswith(".BasicSweeper")
    job = Job(overrides, Path(state.sweep.dir).name, state.job.num, is_trial)
    try:
        job = _run(composed, job)
    except Exception as error:  # kept for the end, since Hydra would show only the first
        job.error = _one_line(error) if isinstance(error, _EXPLAINED) else traceback.format_exc()
        print(f"Job {job.number} failed. The sweep goes on, and says why at its end.", file=sys.stderr)
    job.leave_in(finished)
    return job.figure


def _run_alone(composed: DictConfig, job: Job) -> float:
    """Hydra would print more above any exception but SystemExit."""
    try:
        job = _run(composed, job)
    except _EXPLAINED as error:
        sys.exit(f"Error: {_one_line(error)}")
    if job.flagged:
        print(job.why_flagged, file=sys.stderr)
        sys.exit(FLAGGED)
    return job.figure


def _run(composed: DictConfig, job: Job) -> Job:
    """A sweep's launcher may call this in another process, so it sets itself up."""
    collect_less_garbage()
    config = with_plain_keys(resolved(composed))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"Running {' '.join(job.overrides) or 'the default settings'}", flush=True)
    with stage("Loading libraries"):
        from derand_torch.app.job import run_once

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return run_once(config, job)


def _one_line(error: Exception) -> str:
    if isinstance(error, DerandError):
        return str(error)
    if match := re.search(r"Could not override '(\w+)\.(\S+)'\.", str(error)):
        group, key = match.groups()
        owners = [
            f"{group}={name}" for name, node in options(group).items() if key in node and name[0] != "_"
        ]
        fix = f"Add {' or '.join(owners)}." if owners else "See its settings with --cfg job."
        return f"The chosen {group} has no setting {key!r}. {fix}"
    line = " ".join(str(error).split())
    if isinstance(error, InterpolationResolutionError | GrammarParseError):
        return f"{line}. If ${{ is part of a name, write \\${{ in its place."
    return line
