"""A network's training under a solver: its loss, its snapshots, and the state that resumes it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.fitting.boosted.smoothing import row_weights
from derand_torch.fitting.history import history_point
from derand_torch.fitting.networks import distributed
from derand_torch.fitting.networks.network import Network
from derand_torch.fitting.networks.snapshots import Candidates
from derand_torch.fitting.sampling import MAX_ROWS
from derand_torch.rates import surrogates
from derand_torch.rates.cells import ROWS, add_up
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import Snapshots, by_constraint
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
    """Whoever owns the optimizer descends `loss`, and calls `snapshot` now and then.

    Rates refer to the rows of `data`: in the mixture, in the multipliers and in the loss. Where batches come
    in other proportions, `correct_for` them, or a group that they favour is favoured twice.
    """

    def __init__(
        self,
        network: Network,
        data: FitData,
        *,
        all_rows: Callable[[], Iterable[Batch]],
        solver: str | None,
        step_size: float | None,
        max_snapshots: int | None,
    ) -> None:
        self.compiled = data.require_compiled("Training")
        self.problem = self.compiled.problem
        self.history: list[dict[str, float]] = []
        name = solver or ("lp" if len(self.compiled.goal) else "frank_wolfe")
        self.solver = SOLVERS[name](self.compiled, data.rows.labels, step_size)
        self.solver.is_held_out = data.validation_repeats_rows
        self.candidates = Candidates(network, self.solver, data.rows, all_rows, max_snapshots)
        self.is_descended: bool | None = None  # None until a loss has been asked for
        self._importance: Tensor | None = None  # of a row in each cell: its share of `data` over that served

    @property
    def multipliers(self) -> Tensor:
        return by_constraint(self.compiled, self.solver.multipliers)

    def correct_for(self, served: Iterable[Batch] | None) -> None:
        """From now on batches have the proportions of these, or with None those of `data`."""
        self._importance = None
        if served is None:
            return
        device = self.solver.device
        nothing = self.solver.labels[:0]
        seen = [(self.compiled.cells(nothing), row_weights(nothing))]
        rows = 0
        for _, labels in served:
            seen.append((self.compiled.cells(labels), row_weights(labels)))
            if (rows := rows + len(labels)) >= MAX_ROWS:
                break
        cells, weight = (torch.cat([part.to(device) for part in parts]) for parts in zip(*seen, strict=True))
        wanted = self.solver.row_counts[:, ROWS].to(device)
        self._importance = torch.ones_like(wanted)
        # Each partition corrects what those before it have left.
        for span, own in zip(self.compiled.cells.spans, cells.T, strict=True):
            found = distributed.total(add_up(weight, own[:, None], len(wanted)))
            share = wanted / wanted[span.start : span.stop].sum()
            factors = torch.where((wanted > 0) & (found > 0), share / (found / found.sum()), 1.0)
            self._importance *= factors
            weight = weight * factors[own]

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor | None:
        """None without gradients: a validation loss should not move with the multipliers."""
        if not torch.is_grad_enabled():
            return None
        loss = self._corrected_loss(scores, labels, own_loss)
        if loss.requires_grad and not self.is_descended:
            self.is_descended = False
            loss.register_hook(self._note_descent)
        return loss

    def snapshot(self, step: int, averaged: nn.Module | None = None) -> dict[str, float]:
        """Take the network as it is now, move the multipliers, and return the new point of the history."""
        terms = self.candidates.take(step, averaged)
        self.history = [point for point in self.history if point["step"] != step]
        self.history.append(history_point(step, self.compiled, terms, self.multipliers))
        return self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        self.candidates.keep_thawed()
        self.candidates.network.note_masks()
        snapshots = self.candidates.snapshots
        return {
            "format": _STATE_FORMAT,
            "problem": str(self.problem),
            "rates": list(map(str, self.compiled.rates)),
            "held_out": self.solver.is_held_out,
            "solver": self.solver.state_dict(),
            "snapshots": vars(snapshots) | {"networks": dict(snapshots.networks)},
            "masks": dict(self.candidates.network.masks),
            "history": list(self.history),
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
        self.candidates.network.masks = state.get("masks", {}) | self.candidates.network.masks
        self.history = list(state["history"])

    def _corrected_loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor:
        if self._importance is None:
            return self.solver.loss(scores, labels, own_loss)
        importance = self._importance[self.compiled.cells(labels)].prod(1)
        weight = importance if labels.weight is None else importance * labels.weight
        # The solver scales a batch's weights to a mean of one, which in small batches would undo these.
        size = surrogates.weighted(importance[:, None], labels).mean().float().clamp(min=1e-30)
        own_loss = None if own_loss is None else own_loss / size
        return size * self.solver.loss(scores, replace(labels, weight=weight), own_loss)

    def _note_descent(self, gradient: Tensor) -> None:
        self.is_descended = True
