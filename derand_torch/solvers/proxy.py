"""The paper's proxy-Lagrangian: the model descends hinge surrogates, and the multipliers see true rates.

The multipliers' arithmetic allows leading axes, so one solver can steer a whole grid of models at once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.errors import DerandError
from derand_torch.rates import surrogates
from derand_torch.rates.cells import ROWS, of_rows
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import Snapshots, Solver

MAX_INEQUALITIES = 500  # the solver keeps a square matrix of them
_FLOOR = 1e-3  # of each entry of that matrix, times their number in a column
_MEMORY = (0.9, 0.999)  # Adam's


def stationary(matrix: Tensor) -> Tensor:
    """The λ with Mλ = λ and Σλ = 1, for a positive column-stochastic M.

    >>> stationary(torch.tensor([[0.9, 0.3], [0.1, 0.7]])).round(decimals=4)
    tensor([0.7500, 0.2500])
    """
    system = torch.eye(matrix.shape[-1], device=matrix.device) - matrix + 1
    return torch.linalg.solve_ex(system, torch.ones_like(matrix[..., 0])).result


def ascend(log_matrix: Tensor, multipliers: Tensor, violations: Tensor, step_size: float) -> Tensor:
    """One multiplicative-weights step."""
    return _projected(log_matrix + step_size * _gradient(multipliers, violations))


def _gradient(multipliers: Tensor, violations: Tensor) -> Tensor:
    """vλᵀ, with v = (0, violations)."""
    return pad(violations, (1, 0))[..., :, None] * multipliers[..., None, :]


def _projected(log_matrix: Tensor) -> Tensor:
    """With columns that sum to one, floored so that no entry dies."""
    floor = math.log(_FLOOR / log_matrix.shape[-1])
    return log_matrix.log_softmax(-2).clamp(min=floor).log_softmax(-2)


class ProxyLagrangian(Solver):
    def __init__(self, compiled: CompiledProblem, labels: Labels, step_size: float | None = None) -> None:
        super().__init__(compiled, labels)
        if len(compiled.curved_rates):
            raise DerandError(
                "The proxy solver takes no class mean, and can only compare precision() and fscore() with a "
                "number. Use the solver 'lp'."
            )
        if len(compiled.goal) != 1 or len(compiled.limits) > MAX_INEQUALITIES:
            raise DerandError(
                f"The proxy solver takes a linear objective and up to {MAX_INEQUALITIES} inequalities "
                f"(there are {len(compiled.limits)}). Use the solver 'lp', or 'frank_wolfe' for a class mean."
            )
        self.step_size = 1.0 if step_size is None else step_size
        terms = 2 * len(compiled.rates) + 1
        one = torch.ones(1, dtype=torch.float64)
        forms = [compiled.goal, *(compiled.limits[i : i + 1] for i in range(len(compiled.limits)))]
        self._costs = torch.stack([compiled.costs(p.combine(one, terms), self.row_counts) for p in forms])
        self._costs = self._costs.to(self.device)  # [1 + limits, cells, events + 1]
        self._seen = torch.zeros_like(self._costs[0])  # the counts since the last optimizer step
        self._set(torch.zeros(len(forms), len(forms), dtype=torch.float64).log_softmax(0))

    def interval(self, steps: float, steps_per_epoch: float) -> float:
        return min(steps / 30, max(10, steps / 500 if math.isfinite(steps) else 0))

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor:
        output = self.compiled.output
        cells = self.compiled.cells(labels)
        if scores.requires_grad and not self.is_held_out:
            self._seen += self.compiled.table(output.decide(scores.detach()[:, None]), labels)[0]
        prices = self.prices(first=0 if own_loss is None else 1)

        def weighted(of_cells: Tensor) -> Tensor:
            return surrogates.weighted(of_rows(of_cells, cells), labels)

        if output.kind == "regression":
            surrogate = surrogates.soft_bins(scores, labels.y, weighted(prices.sum(0)), self.edges)
        else:
            costs = weighted(prices.clamp(min=0).sum(0))
            gains = weighted(-prices.clamp(max=0).sum(0))
            surrogate = surrogates.hinge(output, scores, costs, gains)
        return surrogate if own_loss is None else surrogate + self.multipliers[0].float() * own_loss

    def prices(self, first: int = 0) -> Tensor:
        """What an event in a cell costs, by each form from the `first` on: `[..., forms, cells, events]`."""
        return (self.multipliers[..., first:, None, None] * self._costs[first:, :, :ROWS]).float()

    def step(self, total: Callable[[Tensor], Tensor]) -> None:
        if self.is_held_out:  # the latest snapshot's counts stand until the next
            seen = self._seen
        else:
            seen = total(self._seen)
            self._seen = torch.zeros_like(self._seen)
        self.respond(seen)

    def respond(self, table: Tensor) -> None:
        """Move the multipliers, given the model's counts `[..., cells, events + 1]`."""
        rows = self.compiled.cells.rows_in(table)[..., None].clamp(min=1e-300)
        violations = table.flatten(-2) @ self._costs[1:].flatten(1).T / rows
        self._set(self._ascended(violations))

    def observe(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        super().observe(step, scores, snapshots)
        if self.is_held_out:
            self._seen = self.compiled.table(self.compiled.output.decide(scores[:, None]), self.labels)[0]

    def state_dict(self) -> dict[str, Any]:
        return {"log_matrix": self._log_matrix.cpu()} | (
            {"seen": self._seen.cpu()} if self.is_held_out else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set(state["log_matrix"])
        self._seen = state.get("seen", self._seen).to(self.device)

    def _ascended(self, violations: Tensor) -> Tensor:
        return ascend(self._log_matrix, self.multipliers, violations, self.step_size)

    def _set(self, log_matrix: Tensor) -> None:
        self._log_matrix = log_matrix.to(self.device)
        self.multipliers = stationary(self._log_matrix.exp())


class AdamProxyLagrangian(ProxyLagrangian):
    """As the paper's library has it: Adam moves the multipliers, and they start on the objective.

    The gradient is a violation times a multiplier, so about 0.001. Adam's step does not shrink with it.
    """

    def __init__(self, compiled: CompiledProblem, labels: Labels, step_size: float | None = None) -> None:
        super().__init__(compiled, labels, 0.1 if step_size is None else step_size)
        self._mean = torch.zeros_like(self._log_matrix)
        self._square = torch.zeros_like(self._log_matrix)
        self._steps = 0
        start = torch.full_like(self._log_matrix, -math.inf)
        start[0] = 0
        self._set(_projected(start))

    def state_dict(self) -> dict[str, Any]:
        adam = {"mean": self._mean.cpu(), "square": self._square.cpu(), "steps": self._steps}
        return super().state_dict() | adam

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._mean = state["mean"].to(self.device)
        self._square = state["square"].to(self.device)
        self._steps = state["steps"]

    def _ascended(self, violations: Tensor) -> Tensor:
        gradient = _gradient(self.multipliers, violations)
        self._steps += 1
        self._mean = gradient.lerp(self._mean, _MEMORY[0])
        self._square = gradient.square().lerp(self._square, _MEMORY[1])
        mean = self._mean / (1 - _MEMORY[0] ** self._steps)
        square = self._square / (1 - _MEMORY[1] ** self._steps)
        return _projected(self._log_matrix + self.step_size * mean / (square.sqrt() + 1e-8))
