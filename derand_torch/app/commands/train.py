"""`derand train` and `train.py`: the Hydra application."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from derand_torch.app.overrides import rewrite
from derand_torch.app.settings import CONF, options
from derand_torch.errors import DerandError

_command: list[str] = []  # how this program was started, up to its overrides


def run(arguments: Sequence[str]) -> None:
    started_as = sys.argv
    _command[:] = sys.argv[: max(1, len(sys.argv) - len(arguments))]
    sys.argv = [sys.argv[0], *rewrite(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and we choose what to print
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise DerandError(_one_line(error)) from error
    finally:
        sys.argv = started_as


def job(composed: DictConfig) -> None:
    """One run. A sweep's launcher may call this in another process, so it sets itself up."""
    from derand_torch.app.run import Place, run_once

    for name in ("lightning.pytorch", "lightning.fabric", "mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    config: Any = OmegaConf.to_container(composed, resolve=True)
    state = HydraConfig.get()
    # Lightning starts the other processes of a distributed run from sys.argv, and they run this job only.
    sys.argv = [*(_command or sys.argv[:1]), *state.overrides.task]
    in_sweep = state.mode == RunMode.MULTIRUN
    try:
        run_once(config, Place(Path(state.sweep.dir).name, state.job.num) if in_sweep else Place())
    except (DerandError, OSError) as error:
        if in_sweep:
            raise  # the other jobs go on, and Hydra says which one failed
        sys.exit(f"Error: {error}")


def _one_line(error: Exception) -> str:
    if match := re.search(r"Could not override '(\w+)\.(\S+)'\.", str(error)):
        group, key = match.groups()
        owners = [
            f"{group}={name}" for name, node in options(group).items() if key in node and name[0] != "_"
        ]
        fix = f"Add {' or '.join(owners)}." if owners else "See its settings with --cfg job."
        return f"The chosen {group} has no setting {key!r}. {fix}"
    return " ".join(str(error).split())
