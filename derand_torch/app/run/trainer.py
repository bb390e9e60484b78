"""One call of `Trainer.fit`, with the settings of a config."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import lightning as L
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from derand_torch.app.run.cache import Entry, checkpointing
from derand_torch.app.run.setup import Setup
from derand_torch.arguments import optional
from derand_torch.errors import DerandError
from derand_torch.progress import stage, tell
from derand_torch.solvers.rows import Rows
from derand_torch.training.lagrangian import Lagrangian
from derand_torch.training.loader import TensorBatches
from derand_torch.training.searching import Searching

_FULL_BATCH_ROWS = 50_000
_BATCH_SIZE = 1024
_MINIBATCH_FACTOR = 6
_SEARCH_SETTINGS = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_progress_bar": False}


def fit_module(
    setup: Setup,
    module: L.LightningModule,
    lagrangian: Lagrangian,
    after: Sequence[L.Callback] = (),
    *,
    entry: Entry,
    steps: int,
    title: str,
) -> None:
    """Train, or resume from the cache's `entry`. `steps` is the default for full batches."""
    config = setup.config
    splits = setup.dataset.splits
    settings = dict(config["trainer"])
    batch_size, steps = _schedule(config["batch_size"], settings, len(splits["train"]), steps)
    if isinstance(module, Searching):  # it takes one process, and no steps
        settings = dict(_SEARCH_SETTINGS)
        steps = 1
    if not is_overridden("validation_step", module):  # the run reports on its validation rows itself
        settings.setdefault("limit_val_batches", 0)
    saver, plugin = checkpointing(entry.running, config["checkpoint_seconds"])
    bar = [ShownSteps(title)] if settings.pop("enable_progress_bar", True) else []
    # The entry comes before the strategies, so that their failure loses no training.
    trainer = _trainer(settings, steps, [lagrangian, entry, *bar, *after, saver], plugin)
    loaders = {
        name: TensorBatches(trainer, _batch(split), batch_size, steps, config["seed"])
        for name, split in splits.items()
    }
    with entry.resuming() as checkpoint:
        trainer.fit(module, loaders["train"], loaders.get("val"), ckpt_path=checkpoint)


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


def _trainer(settings: dict[str, Any], steps: int, callbacks: list[L.Callback], plugin: Any) -> L.Trainer:
    settings.setdefault("enable_model_summary", False)
    try:
        return L.Trainer(
            **settings,
            max_steps=steps,
            callbacks=callbacks,
            plugins=[plugin],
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
    weight = {} if labels.weight is None else {"sample_weight": labels.weight}
    return rows.x, labels.y, labels.attributes | weight, *([] if labels.key is None else [labels.key])


class ShownSteps(L.Callback):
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
