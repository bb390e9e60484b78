"""The callback that trains under the constraints and ends with the stochastic ensemble."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import lightning as L
import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.fitting.sampling import MAX_ROWS, gather
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.base import Snapshots, Solver
from derand_torch.solvers.column_generation import ColumnGeneration
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.frank_wolfe import FrankWolfe
from derand_torch.solvers.proxy import ProxyLagrangian
from derand_torch.solvers.review import review
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData
from derand_torch.training import processes
from derand_torch.training.candidates import Candidates
from derand_torch.training.passes import require_validation, training_pass, validation_pass
from derand_torch.training.recording import Recorder, find_problem

SOLVERS = {"lp": ColumnGeneration, "proxy": ProxyLagrangian, "frank_wolfe": FrankWolfe}

_LOGGED_MULTIPLIERS = 50
_STATE_FORMAT = 1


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
        for name, count in (("every", every), ("max_snapshots", max_snapshots), ("max_rows", max_rows)):
            if count is not None and not (isinstance(count, int) and count > 0):
                raise DerandError(f"{name} must be a whole number above 0, not {count!r}.")
        for name, number, end in (("step_size", step_size, math.inf), ("confidence", confidence, 1)):
            if number is not None and not (isinstance(number, int | float) and 0 < number < end):
                raise DerandError(f"{name} must be a number above 0 and below {end}, not {number!r}.")
        self._solver_name = solver
        self._every = every
        self._step_size = step_size
        self._confidence = confidence
        self._max_snapshots = max_snapshots
        self._max_rows = max_rows
        self.ensemble: Ensemble | None = None
        self.history: list[dict[str, float]] = []
        self._restored: dict[str, Any] | None = None
        self._solver: Solver | None = None

    @property
    def multipliers(self) -> Tensor:
        if self._solver is None:
            return torch.zeros(0, dtype=torch.float64)
        compiled = self._compiled
        of_limits = self._solver.multipliers[len(compiled.goal) :].cpu()
        return of_limits.new_zeros(len(compiled.problem.constraints)).index_add_(0, compiled.owner, of_limits)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if getattr(trainer.strategy, "_start_method", "popen") != "popen":
            raise DerandError(
                "Spawned and forked processes cannot hand their models back. Use Trainer(strategy='ddp')."
            )
        find_problem(pl_module)
        if self._confidence is not None:
            require_validation(trainer)
        self.ensemble = self._solver = None
        if trainer.ckpt_path is None:
            self._restored = None  # left by validate() or test()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        problem = find_problem(pl_module)
        self._recorder = recorder = Recorder(trainer, pl_module, problem)
        rows = self._gather(training_pass)
        self._compiled = compiled = CompiledProblem.of(problem, recorder.network.width, rows.labels)
        self._data = FitData(rows, compiled, lambda: self._gather(validation_pass))
        name = self._solver_name or ("lp" if len(compiled.goal) else "frank_wolfe")
        self._solver = solver = SOLVERS[name](compiled, rows.labels, self._step_size)
        self._candidates = Candidates(
            recorder.network, solver, rows, lambda: recorder.batches(training_pass), self._max_snapshots
        )
        self._interval = self._every or _interval(trainer, solver)
        self._step = trainer.global_step
        self.history = []
        if self._restored is not None:
            self._restore(solver, self._restored)
        problem._loss = solver.loss

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        previous = self._step
        self._step = trainer.global_step
        if self._step == previous or self._solver is None:
            return  # gradients are still being accumulated
        self._solver.step(processes.total)
        if self._step // self._interval > previous // self._interval:
            self._snapshot(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Runs once, from whichever of the two callbacks comes first."""
        if self.ensemble is not None:
            return
        if self._solver is None:  # resumed from the last step, so that Lightning had nothing left to train
            self.on_train_start(trainer, pl_module)
        assert self._solver is not None
        self._compiled.problem._loss = None
        if not self.history or self.history[-1]["step"] != self._step:
            self._snapshot(trainer)
        pool = self._candidates.pool(recount_all=self._confidence is not None)
        if self._confidence is None:
            self.ensemble = Ensemble.of(pool, self._solver.weigh(pool.terms))
        else:
            from derand_torch.guarantees.confidence import tighten

            self.ensemble = tighten(pool, self._compiled, self._data.validation, self._confidence)
        for message in review(self.ensemble, self._compiled, self._data.rows.labels):
            warnings.warn(message, DerandWarning, stacklevel=1)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._restored is not None:
            self.on_train_end(trainer, pl_module)

    def on_exception(
        self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException
    ) -> None:
        if self._solver is not None:
            self._compiled.problem._loss = None

    def state_dict(self) -> dict[str, Any]:
        if self._solver is None:
            return self._restored or {}
        snapshots = self._candidates.snapshots
        return {
            "format": _STATE_FORMAT,
            "problem": str(self._compiled.problem),
            "solver": self._solver.state_dict(),
            "snapshots": vars(snapshots) | {"networks": dict(snapshots.networks)},
            "history": list(self.history),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict or None

    def _restore(self, solver: Solver, state: dict[str, Any]) -> None:
        if state["format"] > _STATE_FORMAT:
            raise DerandError("The checkpoint was written by a newer derand_torch. Upgrade to resume it.")
        same_solver = state["solver"].keys() == solver.state_dict().keys()
        same_rates = state["snapshots"]["terms"].shape[1] == self._candidates.snapshots.terms.shape[1]
        if not (same_solver and same_rates and state["problem"] == str(self._compiled.problem)):
            raise DerandError(
                f"The checkpoint belongs to another solver, problem ({state['problem']}) or set of groups. "
                "Resume with the same ones, or load only the module's weights."
            )
        solver.load_state_dict(state["solver"])
        self._candidates.snapshots = Snapshots(**state["snapshots"])
        self.history = list(state["history"])
        self._restored = None

    def _gather(self, one_pass: Callable[[L.Trainer], Iterable[Any]]) -> Rows:
        regression = any(rate.definition.regression for rate in self._recorder.problem._leaves())
        return processes.pooled(gather(self._recorder.batches(one_pass), self._max_rows, not regression))

    def _snapshot(self, trainer: L.Trainer) -> None:
        figures = self._compiled.figures(self._candidates.take(self._step))
        multipliers = self.multipliers[:_LOGGED_MULTIPLIERS].tolist()
        metrics = {"snapshot/objective": figures.objective, "snapshot/violation": figures.violation}
        metrics |= {f"multiplier/{index}": value for index, value in enumerate(multipliers)}
        self.history.append({"step": self._step} | metrics)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._step)


def _interval(trainer: L.Trainer, solver: Solver) -> float:
    """The solver's choice of steps between snapshots. A stream's length is infinite until it has ended."""
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    endless = trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(per_epoch))
    steps = math.inf if endless else trainer.estimated_stepping_batches
    per_epoch = getattr(trainer.train_dataloader, "steps_per_pass", per_epoch)
    interval = solver.interval(steps, per_epoch if math.isfinite(per_epoch) else 100)
    return max(1, round(interval)) if math.isfinite(interval) else interval
