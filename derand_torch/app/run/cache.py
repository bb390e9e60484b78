"""Keeps what each training found under a hash of everything that it depends on."""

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

from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import leads
from derand_torch.app.settings.files import OUTPUTS, PACKAGE
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.saving import folder

_TRAINING_SETTINGS = ("seed", "model", "batch_size", "trainer")


def cached(setup: Setup, about: Any, train: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """What `train` returns, now or in an earlier run. It is told where to keep a checkpoint as it goes."""
    config = setup.config
    described = [about, setup.dataset.digest, {key: config[key] for key in _TRAINING_SETTINGS}, _code()]
    name = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]
    entry = (OUTPUTS / "cache" / name).resolve()
    entry.parent.mkdir(parents=True, exist_ok=True)
    checkpoint = entry.with_suffix(".ckpt")
    # The machines of one run need not share a disk, and all must train or none.
    is_kept = config["cache"] and config["trainer"].get("num_nodes", 1) == 1
    # The jobs of a parallel sweep wait here for one training.
    with FileLock(entry.with_suffix(".lock")) if leads() else nullcontext():
        if is_kept:
            with suppress(DerandError):  # absent, or damaged and so trained again
                return folder.read(entry)
        found = train(checkpoint)
        if leads():
            if is_kept:
                _store(entry, found)
            shutil.rmtree(checkpoint, ignore_errors=True)
        return found


def _store(entry: Path, found: dict[str, Any]) -> None:
    try:
        folder.write(entry, found, overwrite=True)
    except (OSError, DerandError) as error:
        warnings.warn(f"The training could not be cached: {error}", DerandWarning, stacklevel=1)


@cache
def _code() -> list[str]:
    """Another version of this package or of its libraries may train another model."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(version, ("torch", "lightning", "scipy", "scikit-learn"))]
