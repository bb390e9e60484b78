"""The callback that trains under the constraints and ends with the stochastic ensemble."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import lightning as L
from torch import Tensor

from derand_torch.arguments import checked, optional
from derand_torch.errors import DerandError, nearest
from derand_torch.fitting import pipeline, processes
from derand_torch.fitting.descent import SOLVERS, Descent
from derand_torch.fitting.history import History
from derand_torch.fitting.sampling import MAX_ROWS, gather
from derand_torch.rates.problem import intercept, is_regression
from derand_torch.solvers.base import Solver
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData
from derand_torch.training.passes import require_validation, training_pass, validation_pass
from derand_torch.training.recording import Recorder, find_problem, on_device
from derand_torch.training.searching import Searching

Pass = Callable[[L.Trainer], Iterable[Any]]


class Lagrangian(L.Callback):
    """Moves the multipliers of the module's `Problem`, takes snapshots, and shrinks them to an ensemble.

    Args:
        solver: "lp", "proxy" or "frank_wolfe". By default "lp", or "frank_wolfe" for a mean over classes.
        every: Optimizer steps between snapshots. By default about 30 snapshots are spread over training.
        step_size: For "lp", the share of the way to the duals (0.5); for "proxy", the learning rate (1).
        confidence: Tighten the constraints on the validation rows, to hold on new data this often.
        max_snapshots: Beyond this many, snapshots that the ensemble does not use are dropped. By default as
            many as fit in 256 MB.
        max_rows: Beyond this many training rows, snapshots are compared on a sample. The final ensemble is
            always weighed on every row.

    Attributes:
        ensemble: After training, the `members` and their `weights`.
        multipliers: One for each constraint.
        history: The objective, violation and multipliers at each snapshot, as sent to the loggers.
    """

    def __init__(
        self,
        solver: str | None = None,
        *,
        every: int | None = None,
        step_size: float | None = None,
        confidence: float | None = None,
        max_snapshots: int | None = None,
        max_rows: int = MAX_ROWS,
    ) -> None:
        if solver is not None and solver not in SOLVERS:
            raise DerandError(f"There is no solver {solver!r}. {nearest(solver, SOLVERS)}")
        self._solver_name = solver
        self._every = optional("every", every)
        self._step_size = optional("step_size", step_size)
        self._confidence = optional("confidence", confidence)
        self._max_snapshots = optional("max_snapshots", max_snapshots)
        self._max_rows = checked("max_rows", max_rows)
        self.ensemble: Ensemble | None = None
        self._history = History()
        self._restored: dict[str, Any] | None = None
        self._descent: Descent | None = None
        self._step = 0

    @property
    def history(self) -> list[dict[str, float]]:
        return self._history.points

    @property
    def multipliers(self) -> Tensor:
        return self._history.multipliers if self._descent is None else self._descent.multipliers

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if hasattr(trainer.strategy.launcher, "update_main_process_results"):  # only spawn and fork have it
            raise DerandError(
                "Spawned and forked processes cannot hand their models back. Use Trainer(strategy='ddp')."
            )
        find_problem(pl_module)
        if self._confidence is not None:
            require_validation(trainer)
        self.ensemble = None
        self._descent = None
        if trainer.ckpt_path is None:
            self._restored = None  # left by validate() or test()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._history = History()
        if isinstance(pl_module, Searching):
            self._search(trainer, pl_module)
        else:
            self._start_descent(trainer, pl_module)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if self._descent is None or trainer.global_step == self._step:
            return  # gradients are still being accumulated
        is_due = trainer.global_step // self._interval > self._step // self._interval
        self._step = trainer.global_step
        self._descent.solver.step(processes.total)
        if is_due:
            _log(trainer, self._descent.snapshot(self._step))

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Runs once, from whichever of the two callbacks comes first."""
        if self.ensemble is None and self._descent is None:
            self.on_train_start(trainer, pl_module)  # resumed from the last step, with nothing left to train
        if self.ensemble is not None:
            return
        descent = self._descent
        assert descent is not None
        intercept(descent.problem, None)
        if not self.history or self.history[-1]["step"] != self._step:
            _log(trainer, descent.snapshot(self._step))
        pool = descent.candidates.pool(recount_all=self._confidence is not None)
        self.ensemble = pipeline.weigh(pool, self._data, self._confidence, descent.solver.weigh)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._restored is not None or isinstance(pl_module, Searching):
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
        problem = find_problem(module)
        recorder = Recorder(trainer, module, problem)

        def read(one_pass: Pass) -> Rows:
            return processes.pooled(
                gather(recorder.batches(one_pass), self._max_rows, not is_regression(problem))
            )

        rows = read(training_pass)
        self._data = pipeline.prepare(problem, recorder.network.width, rows, lambda: read(validation_pass))
        self._descent = Descent(
            recorder.network,
            self._data,
            self._history,
            all_rows=lambda: recorder.batches(training_pass),
            solver=self._solver_name,
            step_size=self._step_size,
            max_snapshots=self._max_snapshots,
        )
        self._interval = self._every or _interval(trainer, self._descent.solver)
        self._step = trainer.global_step
        if self._restored is not None:
            self._descent.restore(self._restored, is_finished=0 <= trainer.max_steps <= trainer.global_step)
            self._restored = None
        intercept(problem, self._descent.loss)

    def _search(self, trainer: L.Trainer, module: Searching) -> None:
        def read(one_pass: Pass) -> Rows:
            batches = (module.rows_in(on_device(trainer, batch)) for batch in one_pass(trainer))
            return gather(batches, module.max_rows, not is_regression(module.problem))

        data = pipeline.prepare(
            module.problem, module.outputs, read(training_pass), lambda: read(validation_pass)
        )
        pool, self._data, multipliers = module.search(data)
        for step, (terms, own) in enumerate(zip(pool.terms, multipliers, strict=True), 1):
            _log(trainer, self._history.add(step, self._data.require_compiled("A search"), terms, own))
        self.ensemble = pipeline.weigh(pool, self._data, self._confidence)


def outcome_of(lagrangian: Lagrangian) -> tuple[Ensemble, FitData]:
    """What a finished training hands to the strategies."""
    assert lagrangian.ensemble is not None
    return lagrangian.ensemble, lagrangian._data


def _log(trainer: L.Trainer, point: dict[str, float]) -> None:
    metrics = {name: value for name, value in point.items() if name != "step"}
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=int(point["step"]))


def _interval(trainer: L.Trainer, solver: Solver) -> float:
    """The solver's choice of steps between snapshots. A stream's length is infinite until it has ended."""
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    endless = trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(per_epoch))
    steps = math.inf if endless else trainer.estimated_stepping_batches
    per_epoch = getattr(trainer.train_dataloader, "steps_per_pass", per_epoch)
    interval = solver.interval(steps, per_epoch if math.isfinite(per_epoch) else 100)
    return max(1, round(interval)) if math.isfinite(interval) else interval
