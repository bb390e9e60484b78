"""Batches of tensors that are already in memory or mapped from disk, without a DataLoader's cost per row."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import torch
from torch import Tensor

from derand_torch.kernels.devices import has_float64
from derand_torch.kernels.inputs import Inputs
from derand_torch.training.sparse_rows import attach_sparse_form

_PASS_ROWS = 2**16
_RUN = 16  # consecutive rows that a minibatch takes together, so that reading from disk is not all seeks


class TensorBatches:
    """One long epoch of `steps` batches. Each depends only on the seed and its step, so resuming is exact.

    Without a `batch_size` every batch is all rows. Each process takes its own share of every batch.
    """

    def __init__(
        self, trainer: L.Trainer, batch: tuple[Any, ...], batch_size: int | None, steps: int, seed: int
    ) -> None:
        self.trainer = trainer
        self.data = Inputs(batch)
        if not has_float64(trainer.strategy.root_device):
            self.data = self.data.map(lambda x: x.float() if x.is_floating_point() else x)
        self.steps = steps
        self.seed = seed
        self.batch_size = None if batch_size is None or batch_size >= self.data.rows else batch_size
        self.steps_per_pass = math.ceil(self.data.rows / (self.batch_size or self.data.rows))

    def __len__(self) -> int:
        return self.steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        # A generator, so that the step is read after Lightning has restored a checkpoint.
        first = self.trainer.global_step * self.trainer.accumulate_grad_batches
        batch_at = self._minibatches(self.batch_size) if self.batch_size else self._full_batch()
        yield from map(batch_at, range(first, len(self)))

    @property
    def each_row_once(self) -> list[tuple[Any, ...]]:
        """This process's share of the rows."""
        share = self.data[self._share]
        return [share[rows].args for rows in share.blocks(_PASS_ROWS)]

    @property
    def _share(self) -> slice:
        return slice(self.trainer.global_rank, None, self.trainer.world_size)

    def _full_batch(self) -> Callable[[int], tuple[Any, ...]]:
        batch = (
            self.data[self._share].map(lambda x: x.contiguous().to(self.trainer.strategy.root_device)).args
        )
        attach_sparse_form(batch[0])
        return lambda _: batch

    def _minibatches(self, size: int) -> Callable[[int], tuple[Any, ...]]:
        generator = torch.Generator()
        rows = self.data.rows
        run = _RUN if rows > 1_000_000 and size % _RUN == 0 else 1

        def batch_at(index: int) -> tuple[Any, ...]:
            generator.manual_seed(self.seed * 1_000_003 + index)
            starts = torch.randint(rows, (size // run, 1), generator=generator)
            chosen: Tensor = (starts + torch.arange(run)).flatten()[self._share] % rows
            return self.data.select(chosen).args

        return batch_at
