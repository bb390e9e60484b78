"""Keeps each training's checkpoint under everything that it depends on.

A finished training is the checkpoint of its last step. Resuming from it trains nothing, and gives the
callbacks their snapshots back.
"""

import hashlib
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lightning as L
from filelock import FileLock
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO

from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import OUTPUTS, PACKAGE, leads
from derand_torch.arguments import checked
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.saving import folder

_TRAINING_SETTINGS = ("seed", "model", "batch_size", "trainer")


class Entry(L.Callback):
    """One training's place in the cache. As a callback, it stores the training when that ends."""

    def __init__(self, setup: Setup, about: Any) -> None:
        config = setup.config
        described = [about, setup.dataset.digest, {key: config[key] for key in _TRAINING_SETTINGS}, _code()]
        name = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]
        self.running = (OUTPUTS / "cache" / f"{name}.ckpt").resolve()
        self.running.parent.mkdir(parents=True, exist_ok=True)
        self._is_kept = config["cache"]
        self._finished = self.running.with_suffix("" if self._is_kept else ".once")
        # The machines of one run need not share a disk, and all must train or none.
        self._is_reusable = config["trainer"].get("num_nodes", 1) == 1
        self._is_stored = False

    @contextmanager
    def resuming(self) -> Iterator[Path | None]:
        """Yields the checkpoint to start from. The jobs of a parallel sweep wait here for one training."""
        with ExitStack() as lock:
            lock.enter_context(self._lock())
            self._is_stored = self._is_reusable and _is_whole(self._finished)
            if self._is_stored and self._is_kept:
                lock.close()
            yield self._finished if self._is_stored else self.running if self.running.exists() else None

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._is_stored:
            return
        try:
            if self._is_reusable:
                trainer.save_checkpoint(self._finished, weights_only=False)
            if leads():
                shutil.rmtree(self.running, ignore_errors=True)
        except (OSError, DerandError) as error:
            warnings.warn(f"The training could not be cached: {error}", DerandWarning, stacklevel=1)

    def close(self) -> None:
        """With `cache=false`, a finished training lasts only as long as its run needs it."""
        if not self._is_kept and leads():
            with self._lock():
                shutil.rmtree(self._finished, ignore_errors=True)

    def _lock(self) -> Any:
        return FileLock(self.running.with_suffix(".lock")) if leads() else nullcontext()


def _is_whole(checkpoint: Path) -> bool:
    try:
        folder.read(checkpoint)
    except DerandError:  # absent, or damaged and so trained again
        return False
    return True


@cache
def _code() -> list[str]:
    """Another version of this package or of its libraries may train another model."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(version, ("torch", "lightning", "scipy"))]


class StoredCheckpoints(CheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        folder.write(Path(path), checkpoint, overwrite=True)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return folder.read(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        shutil.rmtree(path, ignore_errors=True)


class _Latest(ModelCheckpoint):
    """Keeps no state, which would put this machine's paths into the checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {}


def checkpointing(path: Path, seconds: float) -> tuple[ModelCheckpoint, CheckpointIO]:
    """The callback and the plugin that keep one checkpoint, at `path`, which must end in .ckpt."""
    interval = timedelta(seconds=checked("checkpoint_seconds", seconds))
    saver = _Latest(path.parent, path.stem, train_time_interval=interval, enable_version_counter=False)
    return saver, StoredCheckpoints()
