"""At which optimizer steps snapshots are taken."""

import math
from dataclasses import dataclass

import lightning as L
from lightning.pytorch.callbacks import Timer

from derand_torch.solvers.base import Solver

_PASSES_PER_EPOCH = 2  # of a costly network's snapshots, which then cost less than its training
_FEWEST_SNAPSHOTS = 3
_PER_DOUBLING = 4  # snapshots while the steps so far double, in a training that may end at any time


@dataclass(frozen=True)
class Schedule:
    """The steps between snapshots. They depend on the step alone, so a resumed training has the same.

    With `dense_until`, snapshots are close together up to that step, and then thin out to the `interval`.
    """

    interval: float
    costly_interval: float
    dense_until: float | None = None

    def is_due(self, earlier: int, step: int, is_costly: bool) -> bool:
        interval = self.costly_interval if is_costly else self.interval
        if self.dense_until is not None and not is_costly:
            spacing = max(1, max(step, self.dense_until) / _PER_DOUBLING)
            interval = min(interval, 2 ** int(math.log2(spacing)))
        return step // interval > earlier // interval


def default_schedule(trainer: L.Trainer, solver: Solver, steps_per_pass: float) -> Schedule:
    """Training on the rows that a snapshot is scored on takes `steps_per_pass`."""
    steps = _steps(trainer)
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    per_epoch = getattr(trainer.train_dataloader, "steps_per_pass", per_epoch)
    interval = solver.interval(steps, per_epoch if math.isfinite(per_epoch) else 100)
    if math.isinf(interval):
        return Schedule(interval, interval)
    interval = max(1, round(interval))
    affordable = math.ceil(min(steps_per_pass / _PASSES_PER_EPOCH, steps / _FEWEST_SNAPSHOTS))
    dense_until = steps_per_pass if math.isinf(steps) or _may_stop_early(trainer) else None
    return Schedule(interval, max(interval, affordable), dense_until)


def _steps(trainer: L.Trainer) -> float:
    """A stream's length is infinite until it has ended."""
    is_open = trainer.max_epochs == -1 or math.isinf(trainer.num_training_batches)
    return math.inf if trainer.max_steps == -1 and is_open else trainer.estimated_stepping_batches


def _may_stop_early(trainer: L.Trainer) -> bool:
    is_timed = any(isinstance(each, Timer) for each in trainer.callbacks)  # type: ignore[attr-defined]
    is_stream = math.isinf(trainer.num_training_batches) and trainer.max_epochs != -1
    return is_timed or is_stream or bool(trainer.early_stopping_callbacks)
