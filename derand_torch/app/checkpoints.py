"""Lightning checkpoints in the package's own format: atomic, checked, and free of pickle."""

import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO

from derand_torch.arguments import checked
from derand_torch.saving import folder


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
