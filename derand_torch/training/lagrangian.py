"""The callback that trains under the constraints and ends with the stochastic ensemble."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import lightning as L
import torch
from torch import Tensor

from derand_torch.arguments import checked, optional
from derand_torch.errors import DerandError, DerandWarning, nearest, or_warning
from derand_torch.fitting import pipeline
from derand_torch.fitting.evaluation.overfitting import missed_on
from derand_torch.fitting.networks import distributed
from derand_torch.fitting.networks.descent import SOLVERS, Descent
from derand_torch.fitting.networks.locating import Usage
from derand_torch.fitting.sampling import MAX_ROWS, gather
from derand_torch.progress import stage
from derand_torch.rates.problem import intercept, is_regression
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData
from derand_torch.training import refusals
from derand_torch.training.averaging import averaged_module
from derand_torch.training.passes import (
    Pass,
    require_validation,
    training_pass,
    validation_loaders,
    validation_pass,
)
from derand_torch.training.recording import Recorder, find_problem
from derand_torch.training.schedule import Schedule, default_schedule

_NOT_DESCENDED = (
    "The loss that the problem gave was never descended, so the network did not learn the constraints, and "
    "only its thresholds and mixture meet them. Return that loss from training_step. To descend your own "
    "beside the constraints, return self.problem(scores, y, group, loss=your_loss)."
)


class Lagrangian(L.Callback):
    """Moves the multipliers of the module's `Problem`, takes snapshots, and shrinks them to an ensemble.

    Args:
        solver: "lp", "proxy", "proxy_adam" or "frank_wolfe". By default "lp", or the last for a class mean.
        constrain_on: "train", or "val" for a network that learns its training rows too well. It still
            descends on them, but the multipliers, the mixture and the strategies see the validation rows.
        every: Optimizer steps between snapshots. By default about 30 snapshots are spread over training,
            or for a large network two over each epoch. If training may end at any time, they begin densely.
        step_size: For "lp", the share of the way to the duals (0.5); for "proxy", the learning rate (1),
            and for "proxy_adam" that of the multipliers' Adam (0.1).
        confidence: Tighten the constraints on the validation rows, to hold on new data this often.
        max_snapshots: Beyond this many, snapshots that the ensemble does not use are dropped. By default as
            many as fit in 256 MB.
        max_rows: Beyond this many training rows, snapshots are compared on a sample. The final ensemble is
            always weighed on every row.
        smoothing: Steady the rates of small groups with a model of each row's label and group.

    Attributes:
        ensemble: After training, the `members` and their `weights`.
        multipliers: One for each constraint.
        history: The objective, violation and multipliers at each snapshot, as sent to the loggers.
    """

    def __init__(
        self,
        solver: str | None = None,
        *,
        constrain_on: str = "train",
        every: int | None = None,
        step_size: float | None = None,
        confidence: float | None = None,
        max_snapshots: int | None = None,
        max_rows: int = MAX_ROWS,
        smoothing: bool = False,
    ) -> None:
        if solver is not None and solver not in SOLVERS:
            raise DerandError(f"There is no solver {solver!r}. {nearest(solver, SOLVERS)}")
        if constrain_on not in ("train", "val"):
            raise DerandError(f'constrain_on is "train" or "val", not {constrain_on!r}.')
        self._solver_name = solver
        self._constrain_on = constrain_on
        self._smoothing = smoothing
        self._every = optional("every", every)
        self._step_size = optional("step_size", step_size)
        self._confidence = optional("confidence", confidence)
        self._max_snapshots = optional("max_snapshots", max_snapshots)
        self._max_rows = checked("max_rows", max_rows)
        self.ensemble: Ensemble | None = None
        self._restored: dict[str, Any] | None = None
        self._descent: Descent | None = None
        self._usage: Usage | None = None
        self._splits: dict[str, Rows] = {}
        self._step = 0
        self._data: FitData
        self._training: Pass
        self._schedule: Schedule

    @property
    def history(self) -> list[dict[str, float]]:
        return [] if self._descent is None else self._descent.history

    @property
    def multipliers(self) -> Tensor:
        return torch.zeros(0, dtype=torch.float64) if self._descent is None else self._descent.multipliers

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        refusals.check_trainer(trainer)
        refusals.check_module(pl_module)
        if self._confidence is not None or self._constrain_on == "val":
            require_validation(trainer)
        self.ensemble = None
        self._descent = None
        self._restored = None  # left by validate() or test(); this fit's checkpoint is loaded later

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        find_problem(pl_module)  # the module may have made it in setup() or configure_model()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._start_descent(trainer, pl_module)

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._descent is not None and trainer.train_dataloader is not self._training.loader:
            self._training = training_pass(trainer)  # reloaded, perhaps with another sampler
            self._correct_for_sampling(self._descent, Recorder(trainer, pl_module, self._usage))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if self._descent is None or trainer.global_step == self._step:
            return  # gradients are still being accumulated
        is_costly = self._descent.candidates.rescoring.is_costly
        is_due = self._schedule.is_due(self._step, trainer.global_step, is_costly)
        self._step = trainer.global_step
        self._descent.solver.step(distributed.total)
        if is_due:
            _log(trainer, self._descent.snapshot(self._step, averaged_module(trainer)))

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._descent is not None:
            self._descent.candidates.network.note_masks()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Runs once, from whichever of the two callbacks comes first."""
        if self.ensemble is None and self._descent is None:
            self.on_train_start(trainer, pl_module)  # resumed from the last step, with nothing left to train
        if self.ensemble is not None:
            return
        descent = self._descent
        assert descent is not None
        intercept(descent.problem, None)
        if descent.is_descended is False:
            warnings.warn(_NOT_DESCENDED, DerandWarning, stacklevel=2)
        averaged = averaged_module(trainer)  # it may have moved since this step's snapshot
        if averaged is not None or not self.history or self.history[-1]["step"] != self._step:
            _log(trainer, descent.snapshot(self._step, averaged))
        descent.candidates.prune_alike()
        pool = descent.candidates.pool(recount_all=self._confidence is not None)
        data = replace(self._data, rows=descent.candidates.rows)
        if self._constrain_on == "val":
            data = _validated_on(data, data.counted_rows or data.rows)
        self.ensemble = pipeline.weigh(pool, data, self._confidence, descent.solver.weigh)
        self._data = replace(data, rows=data.rows.scored(self.ensemble.members))
        self._splits = {self._constrain_on: data.counted_rows or self._data.rows}
        if self._constrain_on == "train":
            self._check_on_validation(trainer, self.ensemble)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning skips `on_train_end` when it resumes from the last step."""
        if self.ensemble is None and self._restored is not None:
            with back_on_device(trainer):
                self.on_train_end(trainer, pl_module)

    def on_exception(
        self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException
    ) -> None:
        if self._descent is not None:
            intercept(self._descent.problem, None)

    def state_dict(self) -> dict[str, Any]:
        return (self._restored or {}) if self._descent is None else self._descent.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict or None

    def _start_descent(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        recorder = Recorder(trainer, module)
        problem = recorder.problem
        is_held_out = self._constrain_on == "val"
        self._training = training_pass(trainer)
        constrained = validation_pass(trainer) if is_held_out else self._training

        def read(source: Pass) -> Rows:
            with stage("Gathering the rows"):
                own = gather(
                    recorder.batches(source), self._max_rows, not is_regression(problem), problem.min_group
                )
                return distributed.pooled(own)

        if is_held_out:
            list(recorder.batches(replace(self._training, limit=1)))  # the network is learnt from training
        rows = read(constrained)
        self._usage = recorder.usage
        validation = cache(lambda: read(validation_pass(trainer)))
        data = pipeline.prepare(problem, recorder.network.width, rows, validation, smoothing=self._smoothing)
        self._data = (
            replace(data, validation_repeats_rows=True, rows_name="validation") if is_held_out else data
        )
        self._descent = Descent(
            recorder.network,
            self._data,
            all_rows=lambda: recorder.batches(constrained),
            solver=self._solver_name,
            step_size=self._step_size,
            max_snapshots=self._max_snapshots,
        )
        steps_per_pass = len(rows) / (recorder.batch_rows * trainer.accumulate_grad_batches)
        steps_per_pass = trainer.strategy.broadcast(steps_per_pass)  # processes' batches may differ in size
        if self._every:
            self._schedule = Schedule(self._every, self._every)
        else:
            self._schedule = default_schedule(trainer, self._descent.solver, steps_per_pass)
        self._step = trainer.global_step
        if self._restored is not None:
            self._descent.restore(self._restored, is_finished=0 <= trainer.max_steps <= trainer.global_step)
            self._restored = None
        self._correct_for_sampling(self._descent, recorder)
        intercept(problem, self._descent.loss)

    def _correct_for_sampling(self, descent: Descent, recorder: Recorder) -> None:
        is_needed = self._constrain_on == "val" or self._training.is_resampled
        descent.correct_for(recorder.batches(self._training, as_served=True) if is_needed else None)

    def _check_on_validation(self, trainer: L.Trainer, ensemble: Ensemble) -> None:
        compiled = self._data.require_compiled("Training")
        if not (len(compiled.limits) and trainer.limit_val_batches and len(validation_loaders(trainer)) == 1):
            return
        doubt = None
        with or_warning("The validation rows were not checked, which takes batches like training's"):
            validation = self._data.validation.scored(ensemble.members)
            doubt = missed_on(validation, ensemble, compiled)
            self._data = _validated_on(self._data, validation)
            self._splits["val"] = validation
        if doubt:
            warnings.warn(doubt, DerandWarning, stacklevel=2)


def data_of(lagrangian: Lagrangian) -> FitData:
    """The rows and the problem of a training that has begun."""
    return lagrangian._data


def outcome_of(lagrangian: Lagrangian) -> tuple[Ensemble, FitData]:
    """What a finished training hands to the strategies."""
    assert lagrangian.ensemble is not None
    return lagrangian.ensemble, lagrangian._data


def usage_of(lagrangian: Lagrangian) -> Usage | None:
    """How the module calls its network, if it has one."""
    return lagrangian._usage


def splits_of(lagrangian: Lagrangian) -> dict[str, Rows]:
    """The rows that a finished training holds, as "train" and "val"."""
    return lagrangian._splits


def _validated_on(data: FitData, rows: Rows) -> FitData:
    return replace(data, get_validation=lambda: rows)


@contextmanager
def back_on_device(trainer: L.Trainer) -> Iterator[None]:
    """By `on_fit_end` the module is on the CPU, where NCCL could not add up what the processes count."""
    trainer.lightning_module.to(trainer.strategy.root_device)
    try:
        yield
    finally:
        trainer.lightning_module.cpu()


def _log(trainer: L.Trainer, point: dict[str, float]) -> None:
    metrics = {name: value for name, value in point.items() if name != "step"}
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=int(point["step"]))
