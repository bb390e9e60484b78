"""The callback that trains under the constraints and ends with the stochastic ensemble."""

import math
import warnings
from typing import Any

import lightning as L
import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.kernels.members import Members, Zero
from derand_torch.rates.program import Program
from derand_torch.solvers.base import CONSTANT, Snapshots, Solver
from derand_torch.solvers.column_generation import ColumnGeneration
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.frank_wolfe import FrankWolfe
from derand_torch.solvers.proxy import ProxyLagrangian
from derand_torch.solvers.review import review
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import Evidence
from derand_torch.training import processes
from derand_torch.training.recording import Recorder, find_problem
from derand_torch.training.sampling import MAX_ROWS, gather

SOLVERS = {"lp": ColumnGeneration, "proxy": ProxyLagrangian, "frank_wolfe": FrankWolfe}

_SNAPSHOT_BYTES, _FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS = 2**28, 4, 512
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
        self._solver_name, self._every, self._step_size = solver, every, step_size
        self._confidence, self._max_snapshots, self._max_rows = confidence, max_snapshots, max_rows
        self.ensemble: Ensemble | None = None
        self.history: list[dict[str, float]] = []
        self._restored: dict[str, Any] | None = None
        self._solver: Solver | None = None

    @property
    def multipliers(self) -> Tensor:
        if self._solver is None:
            return torch.zeros(0, dtype=torch.float64)
        program = self._program
        of_limits = self._solver.multipliers[len(program.goal) :].cpu()
        return of_limits.new_zeros(len(program.problem.constraints)).index_add_(0, program.owner, of_limits)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        problem = find_problem(pl_module)
        self._recorder = Recorder(trainer, pl_module, problem)
        self._regression = any(rate.definition.regression for rate in problem._leaves())
        self._rows = self._gather(trainer.train_dataloader)
        labels = self._rows.labels
        self._program = program = Program.of(problem, self._recorder.width, labels)
        name = self._solver_name or ("lp" if len(program.goal) else "frank_wolfe")
        self._solver = solver = SOLVERS[name](program, labels, self._step_size)
        self._snapshots, self.history, self.ensemble = solver.start(), [], None
        if self._restored is not None:
            self._restore(solver, self._restored)
        problem._loss = solver.loss

        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        endless = trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(per_epoch))
        steps = math.inf if endless else trainer.estimated_stepping_batches
        if hasattr(trainer.train_dataloader, "steps_per_pass"):
            per_epoch = trainer.train_dataloader.steps_per_pass  # type: ignore[union-attr]
        interval = self._every or solver.interval(steps, per_epoch if math.isfinite(per_epoch) else 100)
        self._interval = max(1, round(interval)) if math.isfinite(interval) else interval
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if trainer.global_step == self._step or self._solver is None:
            return  # gradients are still being accumulated
        previous, self._step = self._step, trainer.global_step
        self._solver.step(processes.total)
        if self._step // self._interval > previous // self._interval:
            self._snapshot(trainer, self._solver)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Runs once, from whichever of the two callbacks comes first."""
        if self.ensemble is not None or self._solver is None:
            return
        if self._step not in self._snapshots.networks:
            self._snapshot(trainer, self._solver)
        pool = self._pool(trainer, self._solver)
        self._evidence = Evidence(self._rows, self._program, lambda: self._validation_rows(trainer))
        if self._confidence is None:
            self.ensemble = Ensemble.of(pool, self._solver.weigh(pool.terms))
        else:
            from derand_torch.guarantees.confidence import tighten

            self.ensemble = tighten(pool, self._program, self._evidence.validation, self._confidence)
        for message in review(self.ensemble, self._program, self._rows.labels):
            warnings.warn(message, DerandWarning, stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        if self._solver is None:
            return self._restored or {}
        return {
            "format": _STATE_FORMAT,
            "problem": str(self._program.problem),
            "solver": self._solver.state_dict(),
            "snapshots": dict(vars(self._snapshots)),
            "history": list(self.history),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict or None

    def _restore(self, solver: Solver, state: dict[str, Any]) -> None:
        if state["format"] > _STATE_FORMAT:
            raise DerandError("The checkpoint was written by a newer derand_torch. Upgrade to resume it.")
        if (
            state["problem"] != str(self._program.problem)
            or state["solver"].keys() != solver.state_dict().keys()
        ):
            raise DerandError(
                f"The checkpoint belongs to another solver or problem ({state['problem']}). "
                "Resume with the same ones, or load only the module's weights."
            )
        solver.load_state_dict(state["solver"])
        self._snapshots, self.history = Snapshots(**state["snapshots"]), list(state["history"])
        self._restored = None

    def _gather(self, loader: Any) -> Rows:
        return processes.pooled(gather(self._recorder.batches(loader), self._max_rows, not self._regression))

    def _validation_rows(self, trainer: L.Trainer) -> Rows:
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        if trainer.val_dataloaders is None and not source.is_defined():
            raise DerandError("This needs rows that were not trained on. Pass a validation loader to fit().")
        loader = source.dataloader() if trainer.val_dataloaders is None else trainer.val_dataloaders
        return self._gather(loader)

    def _snapshot(self, trainer: L.Trainer, solver: Solver) -> None:
        state = processes.first(self._recorder.state())  # batch statistics differ between processes
        scores = self._recorder.scores(state, self._rows)
        if not scores.isfinite().all():
            raise DerandError(
                f"Training diverged: by step {self._step} the scores are not finite. "
                "Lower the learning rate, and check that the inputs are finite and scaled."
            )
        snapshots, newest = self._snapshots, len(self._snapshots.source)
        snapshots.networks[self._step] = state
        solver.observe(self._step, scores, snapshots)
        if trainer.world_size > 1:  # processes on unlike hardware may round a score differently
            solver.load_state_dict(processes.first(solver.state_dict()))
            snapshots.offsets, snapshots.terms = processes.first((snapshots.offsets, snapshots.terms))
        figures = self._program.figures(snapshots.terms[min(newest, len(snapshots.terms) - 1)])
        metrics = {"snapshot/objective": figures.objective, "snapshot/violation": figures.violation}
        metrics |= {
            f"multiplier/{i}": m for i, m in enumerate(self.multipliers[:_LOGGED_MULTIPLIERS].tolist())
        }
        self.history.append({"step": self._step} | metrics)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._step)

        fitting = _SNAPSHOT_BYTES // max(1, sum(value.nbytes for value in state.values()))
        most = self._max_snapshots or min(_MOST_SNAPSHOTS, max(_FEWEST_SNAPSHOTS, fitting))
        if len(snapshots.networks) > most:
            used = set(snapshots.source[solver.weigh(snapshots.terms) > 0].tolist()) - {CONSTANT}
            spare = [step for step in snapshots.networks if step not in used]
            snapshots.keep(used | set(spare[len(spare) - max(1, most * 3 // 4 - len(used)) :]))

    def _pool(self, trainer: L.Trainer, solver: Solver) -> Pool:
        """Freeze the members, and count their decisions again as they will be made from now on."""
        snapshots, recorder, rows, output = self._snapshots, self._recorder, self._rows, self._program.output
        steps, source = snapshots.source.unique(return_inverse=True)
        networks = [
            Zero(output.width) if step == CONSTANT else recorder.network(snapshots.networks[step])
            for step in steps.tolist()
        ]
        members = Members.of(
            networks,
            output,
            rows.widest(),
            source,
            snapshots.offsets,
            path=recorder.path,
            entry=recorder.entry,
        )
        if rows.labels.weight is None:
            table = processes.first(count_members(members, self._program, rows))
        else:
            table = count_members(members, self._program, recorder.batches(trainer.train_dataloader))
            table = processes.total(table.to(rows.labels.y.device)).cpu()
        return Pool(members, self._program.terms(table), snapshots.source != CONSTANT)
