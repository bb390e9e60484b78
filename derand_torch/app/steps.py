"""Shows a training's steps. Lightning's own bars cost more than a step of a linear model."""

from contextlib import ExitStack
from typing import Any

import lightning as L

from derand_torch.app.console import say
from derand_torch.progress import stage, tell


class ShownSteps(L.Callback):
    """One line remains afterwards, so that a log tells a training from a cached result."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._stage = ExitStack()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero and trainer.global_step:
            say(f"Resuming from the checkpoint at step {trainer.global_step}.")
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
