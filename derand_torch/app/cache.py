"""Keeps finished trainings, and the checkpoints of unfinished ones, by everything that they depend on."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from derand_torch.app.settings import OUTPUTS
from derand_torch.app.setup import Setup
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.saving import folder

_TRAINING_SETTINGS = ("seed", "model", "batch_size", "trainer")
_TRAINING_CODE = ("kernels", "rates", "solvers", "fitting", "training", "app/one_training.py", "app/tasks.py")


def cached(setup: Setup, about: Any, train: Callable[[Setup, Path], Any], *, writes: bool) -> Any:
    """What `train(setup, checkpoint)` returns, or returned before for the same data, settings and `about`.

    Only one process of a distributed run `writes`. Its lock makes the jobs of a parallel sweep wait
    for one training instead of repeating it.
    """
    config = setup.config
    described = [about, setup.dataset.digest, {key: config[key] for key in _TRAINING_SETTINGS}, _code()]
    entry = (
        OUTPUTS / "cache" / hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]
    )
    checkpoint = entry.with_suffix(".ckpt").resolve()
    entry.parent.mkdir(parents=True, exist_ok=True)
    # The machines of one run need not share a disk, and all must train or none.
    reusable = config["cache"] and config["trainer"].get("num_nodes", 1) == 1
    with FileLock(entry.with_suffix(".lock")) if writes else nullcontext():
        if reusable and entry.exists():
            with suppress(DerandError):  # a damaged entry is trained again
                return folder.read(entry)
        result = train(setup, checkpoint)
        if writes:
            try:
                if reusable:
                    folder.write(entry, result, overwrite=True)
                shutil.rmtree(checkpoint, ignore_errors=True)
            except (OSError, DerandError) as error:
                warnings.warn(f"The training could not be cached: {error}", DerandWarning, stacklevel=1)
        return result


@cache
def _code() -> list[str]:
    """Another version of the training code or of its libraries may train another model."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for part in (package / name for name in _TRAINING_CODE):
        for path in sorted(part.glob("*.py")) if part.is_dir() else [part]:
            digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(version, ("torch", "lightning", "scipy"))]
