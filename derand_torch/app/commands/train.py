"""`derand train` and `train.py`: the Hydra application."""

import logging
import math
import os
import re
import secrets
import shutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from derand_torch.app import sweep
from derand_torch.app.cli import FLAGGED, Terminated, collect_less_garbage
from derand_torch.app.settings.config import CONF, OUTPUTS, options
from derand_torch.app.settings.overrides import rewrite
from derand_torch.app.settings.quoting import with_plain_keys
from derand_torch.errors import DerandError
from derand_torch.progress import stage

if TYPE_CHECKING:
    from derand_torch.app.job import Ending

_EXPLAINED = (DerandError, OSError, HydraException, OmegaConfBaseException)


def run(arguments: Sequence[str]) -> int:
    started_as = sys.argv
    overrides, flags = rewrite(arguments)
    program = sys.argv[: max(1, len(sys.argv) - len(arguments))]
    one_job = program + [flag for flag in flags if flag not in ("-m", "--multirun")]
    receipts = (OUTPUTS / "sweeps" / f".receipts-{secrets.token_hex(8)}").resolve()

    def task(composed: DictConfig) -> float:
        return job(composed, one_job, receipts)

    sys.argv = [sys.argv[0], *overrides, *flags]  # Hydra takes no flag between overrides
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and we choose what to print
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
        code = sweep.conclude(receipts)
        if best := sweep.best_trial(receipts):
            print(f"\n{best}")
        return code
    except (HydraException, OmegaConfBaseException) as error:
        raise DerandError(_one_line(error)) from error
    finally:
        sys.argv = started_as
        shutil.rmtree(receipts, ignore_errors=True)


def job(composed: DictConfig, command: list[str], receipts: Path) -> float:
    """One run, which `command` and its overrides would start alone. It returns its figure for tuning."""
    state = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(state.overrides.task)  # as typed, with any ${...} unresolved
    # Lightning starts the other processes of a distributed run from sys.argv, and they run this job only.
    sys.argv = [*command, *overrides]
    if state.mode == RunMode.MULTIRUN:
        receipt = sweep.Receipt(Path(state.sweep.dir).name, state.job.num, overrides)
        is_tuning = not state.sweeper._target_.endswith(".BasicSweeper")
        figure = _run_for(receipt, composed, is_tuning)
        receipt.leave_in(receipts)
        if is_tuning:
            sweep.leave_trial(receipts, receipt.number, figure, overrides)
        return figure
    # Hydra would print more above any exception but SystemExit.
    try:
        ending = _run(composed)
    except _EXPLAINED as error:
        sys.exit(f"Error: {_one_line(error)}")
    if ending.flagged:
        print(sweep.flagged_for(ending.flagged), file=sys.stderr)
        sys.exit(FLAGGED)
    return ending.figure


def _run_for(receipt: sweep.Receipt, composed: DictConfig, is_tuning: bool) -> float:
    """A failure is kept for the end, since Hydra would show only the first."""
    try:
        ending = _run(composed, receipt.sweep, receipt.number, is_tuning)
    except _EXPLAINED as error:
        receipt.error = _one_line(error)
    except Exception:
        receipt.error = traceback.format_exc()
    else:
        receipt.flagged = ending.flagged
        return ending.figure
    print(f"Job {receipt.number} failed. The sweep goes on, and says why at its end.", file=sys.stderr)
    return math.inf


def _run(
    composed: DictConfig, sweep_name: str | None = None, number: int | None = None, is_tuning: bool = False
) -> "Ending":
    """A sweep's launcher may call this in another process, so it sets itself up."""
    collect_less_garbage()
    with stage("Loading libraries"):
        from lightning.pytorch.utilities.exceptions import SIGTERMException

        from derand_torch.app.job import Place, run_once

    for name in ("lightning.pytorch", "lightning.fabric", "mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    config = with_plain_keys(OmegaConf.to_container(composed, resolve=True))
    try:
        return run_once(config, Place(sweep_name, number, is_tuning))
    except SIGTERMException:  # it would exit with 0
        raise Terminated from None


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
