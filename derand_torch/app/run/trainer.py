"""A network's training by Lightning, with the settings of a config. Only this needs Lightning."""

import logging
import math
import shutil
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from derand_torch.app.cli import Terminated
from derand_torch.app.run.modules import build_module
from derand_torch.app.run.setup import Setup
from derand_torch.arguments import checked, optional
from derand_torch.errors import DerandError
from derand_torch.progress import stage, tell
from derand_torch.rates.problem import Problem
from derand_torch.saving import folder
from derand_torch.solvers.rows import Rows
from derand_torch.training.lagrangian import Lagrangian
from derand_torch.training.loader import TensorBatches

_FULL_BATCH_ROWS = 50_000
_BATCH_SIZE = 1024
_MINIBATCH_FACTOR = 6


def train(
    setup: Setup, problem: Problem, solver: dict[str, Any], steps: int, title: str, checkpoint: Path
) -> Lagrangian:
    """Resumes from the `checkpoint` of a run that was killed. `steps` is the default for full batches."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    config = setup.config
    torch.manual_seed(config["seed"])
    module = build_module(setup, problem)
    settings = dict(config["trainer"])
    batch_size, steps = _schedule(config["batch_size"], settings, len(setup.rows["train"]), steps)
    if not is_overridden("validation_step", module):  # the run reports on its validation rows itself
        settings.setdefault("limit_val_batches", 0)
    lagrangian = Lagrangian(**solver)
    bar = [_ShownSteps(title)] if settings.pop("enable_progress_bar", True) else []
    trainer = _trainer(settings, steps, [lagrangian, *bar, _Latest(checkpoint, config["checkpoint_seconds"])])
    loaders = {
        name: TensorBatches(trainer, _batch(split), batch_size, steps, config["seed"])
        for name, split in setup.rows.items()
    }
    resumed = checkpoint if checkpoint.exists() else None
    try:
        trainer.fit(module, loaders["train"], loaders.get("val"), ckpt_path=resumed)
    except SIGTERMException:  # it would exit with 0
        raise Terminated from None
    return lagrangian


def _schedule(batch_size: Any, settings: dict[str, Any], rows: int, steps: int) -> tuple[int | None, int]:
    """The batch size and the number of steps. Their keys are taken out of the trainer's `settings`."""
    batch_size = optional("batch_size", batch_size)
    if batch_size is None and rows > _FULL_BATCH_ROWS:
        batch_size = _BATCH_SIZE
    per_pass = math.ceil(rows / (batch_size or rows))
    max_epochs = optional("trainer.max_epochs", settings.pop("max_epochs", None))
    max_steps = optional("trainer.max_steps", settings.pop("max_steps", None))
    if limits := [limit for limit in (max_steps, max_epochs and max_epochs * per_pass) if limit]:
        return batch_size, min(limits)
    return batch_size, steps if per_pass == 1 else max(steps * _MINIBATCH_FACTOR, per_pass)


def _trainer(settings: dict[str, Any], steps: int, callbacks: list[L.Callback]) -> L.Trainer:
    settings.setdefault("enable_model_summary", False)
    try:
        return L.Trainer(
            **settings,
            max_steps=steps,
            callbacks=callbacks,
            plugins=[StoredCheckpoints()],
            logger=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise DerandError(
            f"Lightning refuses the trainer.* settings: {' '.join(str(error).split())}"
        ) from error


def _batch(rows: Rows) -> tuple[Any, ...]:
    labels = rows.labels
    return rows.x, labels.y, labels.as_columns(), *([] if labels.key is None else [labels.key])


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
    """Keeps one checkpoint, at a `path` that ends in .ckpt."""

    def __init__(self, path: Path, seconds: float) -> None:
        interval = timedelta(seconds=checked("checkpoint_seconds", seconds))
        super().__init__(path.parent, path.stem, train_time_interval=interval, enable_version_counter=False)

    def state_dict(self) -> dict[str, Any]:
        """Any state would put this machine's paths into the checkpoint."""
        return {}


class _ShownSteps(L.Callback):
    """One line remains afterwards, so that a log tells a training from a cached result."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._stage = ExitStack()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero and trainer.global_step:
            print(f"Resuming from the checkpoint at step {trainer.global_step}.", flush=True)
        self._step = trainer.global_step
        self._advance = self._stage.enter_context(stage(self._title, trainer.max_steps - self._step))

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        self._advance(trainer.global_step - self._step)
        self._step = trainer.global_step

    def on_train_end(self, trainer: L.Trainer, *args: Any) -> None:
        self._stage.close()
        if trainer.is_global_zero:
            tell(f"{self._title}: {trainer.global_step:,} of {trainer.max_steps:,} steps")

    def on_exception(self, trainer: L.Trainer, *args: Any) -> None:
        self._stage.close()
