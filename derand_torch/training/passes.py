"""Passes over the rows of a user's loader, apart from those that the Trainer makes.

They define the population that a rate refers to: each row that the loader can serve, once.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import lightning as L
from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from derand_torch.errors import DerandError
from derand_torch.training import samplers


@dataclass(frozen=True)
class Pass:
    """Gives batches as the step of its `stage` gets them, but not rounded to half precision.

    `loader` may sit in a list or dict of one, and its batches then do too. `number` is its place among
    several loaders of its stage. No more than `limit` batches are read.
    """

    trainer: L.Trainer
    stage: RunningStage
    loader: Any
    limit: int | None = None
    number: int | None = None
    is_shared: bool = False  # whether the processes are to share it out, though it has no sampler for that

    def batches(self, as_served: bool = False) -> Generator[Any, None, None]:
        """This process's rows: each once, or about as often as the Trainer gets it.

        Training's random numbers are left as they were.
        """
        nested = CombinedLoader(self.loader)
        is_other = as_served and self.is_resampled
        nested.flattened = [samplers.twin(_only(self.loader)) if is_other else self._once.loader]
        with isolate_rng(), _during(self.trainer, self.stage):
            for batch, _, _ in islice(nested, self.limit):
                yield _transferred(self.trainer, batch, self.number or 0)

    @property
    def is_resampled(self) -> bool:
        return self._once.is_resampled

    @cached_property
    def _once(self) -> samplers.Once:
        loader = _only(self.loader)
        is_shared = self.is_shared or samplers.is_distributed(loader)
        share = (self.trainer.global_rank, self.trainer.world_size) if is_shared else (0, 1)
        with isolate_rng():
            return samplers.each_row_once(loader, *share)


def training_pass(trainer: L.Trainer) -> Pass:
    """A stream may never end, so it is read only as far as training will read it."""
    loader = trainer.train_dataloader
    steps = trainer.max_steps * trainer.accumulate_grad_batches
    limit = _stream_limit(loader, trainer.limit_train_batches, steps)
    return Pass(trainer, RunningStage.TRAINING, loader, limit)


def validation_pass(trainer: L.Trainer) -> Pass:
    require_validation(trainer)
    loaders = validation_loaders(trainer)
    if len(loaders) > 1:
        raise DerandError(
            f"The constraints are measured on one validation loader, but fit() has {len(loaders)}. Pass just "
            "that one, or join their datasets with ConcatDataset, and give the others to validate() later."
        )
    loader = _only(loaders)
    # Lightning shares out only the loaders that it has opened.
    is_shared = trainer.val_dataloaders is None and samplers.is_distributed(_only(trainer.train_dataloader))
    limit = _stream_limit(loader, trainer.limit_val_batches)
    return Pass(trainer, RunningStage.VALIDATING, loader, limit, is_shared=is_shared)


def evaluation_passes(trainer: L.Trainer) -> list[Pass]:
    """For each loader of `validate` or `test`, as far as Lightning has read it."""
    stage = RunningStage.TESTING if trainer.testing else RunningStage.VALIDATING
    loaders = CombinedLoader(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    passes = []
    for number, (loader, count) in enumerate(zip(loaders.flattened, counts, strict=True)):
        limit = None if math.isinf(count) or count == sized_len(loader) else int(count)
        passes.append(Pass(trainer, stage, loader, limit, number if len(counts) > 1 else None))
    return passes


def validation_loaders(trainer: L.Trainer) -> list[Any]:
    loaders = trainer.val_dataloaders
    if loaders is None and _validation_source(trainer).is_defined():
        with _during(trainer, RunningStage.VALIDATING):
            loaders = _validation_source(trainer).dataloader()
    if loaders is None:
        return []
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def require_validation(trainer: L.Trainer) -> None:
    if trainer.val_dataloaders is None and not _validation_source(trainer).is_defined():
        raise DerandError("This needs rows that were not trained on. Pass a validation loader to fit().")


def _validation_source(trainer: L.Trainer) -> Any:
    """Lightning shows the loader in public only to a module that has a `validation_step`."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def _only(loaders: Any) -> Any:
    loader, *others = CombinedLoader(loaders).flattened
    if others:
        raise DerandError(
            "Rates are counted on one loader's rows, so a CombinedLoader, list or dict may hold only one. "
            "Join their datasets in one DataLoader with ConcatDataset, and set their shares with a sampler."
        )
    if isinstance(loader, Iterator):
        raise DerandError("The rows are read more than once, but an iterator is used up. Pass a DataLoader.")
    return loader


def _stream_limit(loaders: Any, *limits: float) -> int | None:
    """The least of the `limits` that are numbers of batches, if the loader may have no end."""
    loader = _only(loaders)
    if not has_iterable_dataset(loader) and sized_len(loader) is not None:
        return None
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


@contextmanager
def _during(trainer: L.Trainer, stage: RunningStage) -> Iterator[None]:
    """Hooks and steps ask `trainer.training` whether to augment."""
    earlier = trainer.state.stage
    trainer.state.stage = stage
    try:
        yield
    finally:
        trainer.state.stage = earlier


def is_datamodules(trainer: L.Trainer, hook: str) -> bool:
    """Whether Lightning calls the data module's version of a batch's hook, and not the module's."""
    datamodule = getattr(trainer, "datamodule", None)
    return datamodule is not None and is_overridden(hook, datamodule)


def _transferred(trainer: L.Trainer, batch: Any, number: int) -> Any:
    hook = "on_before_batch_transfer"
    owner = trainer.datamodule if is_datamodules(trainer, hook) else trainer.lightning_module  # type: ignore[attr-defined]
    if not isinstance(trainer.precision_plugin, HalfPrecision):
        batch = trainer.precision_plugin.convert_input(batch)
    return trainer.strategy.batch_to_device(getattr(owner, hook)(batch, number), dataloader_idx=number)
