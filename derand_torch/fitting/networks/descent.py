"""A network's training under a solver: its loss, its snapshots, and the state that resumes it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.fitting.history import History, by_constraint
from derand_torch.fitting.networks.network import Network
from derand_torch.fitting.networks.snapshots import Candidates
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import Snapshots
from derand_torch.solvers.column_generation import ColumnGeneration
from derand_torch.solvers.frank_wolfe import FrankWolfe
from derand_torch.solvers.proxy import AdamProxyLagrangian, ProxyLagrangian
from derand_torch.solvers.rows import Batch
from derand_torch.strategies.base import FitData

SOLVERS = {
    "lp": ColumnGeneration,
    "proxy": ProxyLagrangian,
    "proxy_adam": AdamProxyLagrangian,
    "frank_wolfe": FrankWolfe,
}

_STATE_FORMAT = 1


class Descent:
    """Whoever owns the optimizer descends `loss`, and calls `snapshot` now and then."""

    def __init__(
        self,
        network: Network,
        data: FitData,
        history: History,
        *,
        all_rows: Callable[[], Iterable[Batch]],
        solver: str | None,
        step_size: float | None,
        max_snapshots: int | None,
    ) -> None:
        self.compiled = data.require_compiled("Training")
        self.problem = self.compiled.problem
        self.history = history
        name = solver or ("lp" if len(self.compiled.goal) else "frank_wolfe")
        self.solver = SOLVERS[name](self.compiled, data.rows.labels, step_size)
        self.solver.is_held_out = data.validation_repeats_rows
        self.candidates = Candidates(network, self.solver, data.rows, all_rows, max_snapshots)

    @property
    def multipliers(self) -> Tensor:
        return by_constraint(self.compiled, self.solver.multipliers)

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor | None:
        """None without gradients: a validation loss should not move with the multipliers."""
        return self.solver.loss(scores, labels, own_loss) if torch.is_grad_enabled() else None

    def snapshot(self, step: int) -> dict[str, float]:
        """Take the network as it is now, move the multipliers, and return the new point of the history."""
        terms = self.candidates.take(step)
        return self.history.add(step, self.compiled, terms, self.solver.multipliers)

    def state_dict(self) -> dict[str, Any]:
        self.candidates.keep_thawed()
        snapshots = self.candidates.snapshots
        return {
            "format": _STATE_FORMAT,
            "problem": str(self.problem),
            "rates": list(map(str, self.compiled.rates)),
            "held_out": self.solver.is_held_out,
            "solver": self.solver.state_dict(),
            "snapshots": vars(snapshots) | {"networks": dict(snapshots.networks)},
            "history": list(self.history.points),
        }

    def restore(self, state: dict[str, Any], is_finished: bool) -> None:
        """The snapshots of a training that `is_finished` can also be mixed for other limits on its rates."""
        if state["format"] > _STATE_FORMAT:
            raise DerandError("The checkpoint was written by a newer derand_torch. Upgrade to resume it.")
        own = self.state_dict()
        if state.get("held_out", False) != own["held_out"]:
            raise DerandError(
                "The checkpoint was trained with another constrain_on. "
                "Resume with the same one, or load only the module's weights."
            )
        same_solver = state["solver"].keys() == own["solver"].keys()
        same_groups = state["snapshots"]["terms"].shape[1] == own["snapshots"]["terms"].shape[1]
        same_problem = state["problem"] == own["problem"]
        same_rates = state.get("rates") == own["rates"]
        if not (same_solver and same_groups and (same_problem or (is_finished and same_rates))):
            raise DerandError(
                f"The checkpoint belongs to another solver, problem ({state['problem']}) or set of groups. "
                "Resume with the same ones, or load only the module's weights."
            )
        if same_problem:
            self.solver.load_state_dict(state["solver"])
        self.candidates.restore(Snapshots(**state["snapshots"]))
        self.history.points = list(state["history"])
