"""The paper's proxy-Lagrangian: the model descends hinge surrogates, and the multipliers see true rates."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates import surrogates
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import Snapshots, Solver

MAX_INEQUALITIES = 500  # the solver keeps a square matrix of them


def stationary(matrix: Tensor) -> Tensor:
    """The λ with Mλ = λ and Σλ = 1, for a positive column-stochastic M.

    >>> stationary(torch.tensor([[0.9, 0.3], [0.1, 0.7]])).round(decimals=4)
    tensor([0.7500, 0.2500])
    """
    system = torch.eye(len(matrix), device=matrix.device) - matrix + 1
    return torch.linalg.solve_ex(system, torch.ones_like(matrix[0])).result


def ascend(log_matrix: Tensor, multipliers: Tensor, violations: Tensor, step_size: float) -> Tensor:
    """One multiplicative-weights step along vλᵀ, with v = (0, violations), floored so no entry dies."""
    gradient = torch.outer(torch.cat([violations.new_zeros(1), violations]), multipliers)
    floor = math.log(1e-3 / len(log_matrix))
    return (log_matrix + step_size * gradient).log_softmax(0).clamp(min=floor).log_softmax(0)


class ProxyLagrangian(Solver):
    def __init__(self, compiled: CompiledProblem, labels: Labels, step_size: float | None = None) -> None:
        super().__init__(compiled, labels)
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
        cell = self.compiled.cells(labels)
        if scores.requires_grad and not self.is_held_out:
            self._seen += self.compiled.table(output.decide(scores.detach()[:, None]), labels)[0]
        first = 0 if own_loss is None else 1
        prices = (self.multipliers[first:, None, None] * self._costs[first:, :, :ROWS]).float()

        def of_rows(of_cells: Tensor) -> Tensor:
            return surrogates.weighted(of_cells.index_select(0, cell), labels)

        if output.kind == "regression":
            surrogate = surrogates.soft_bins(scores, labels.y, of_rows(prices.sum(0)), self.edges)
        else:
            costs = of_rows(prices.clamp(min=0).sum(0))
            gains = of_rows(-prices.clamp(max=0).sum(0))
            surrogate = surrogates.hinge(output, scores, costs, gains)
        return surrogate if own_loss is None else surrogate + self.multipliers[0].float() * own_loss

    def step(self, total: Callable[[Tensor], Tensor]) -> None:
        if self.is_held_out:  # the latest snapshot's counts stand until the next
            seen = self._seen
        else:
            seen = total(self._seen)
            self._seen = torch.zeros_like(self._seen)
        violations = (self._costs[1:] * seen).sum((1, 2)) / seen[:, ROWS].sum().clamp(min=1e-300)
        self._set(ascend(self._log_matrix, self.multipliers, violations, self.step_size))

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

    def _set(self, log_matrix: Tensor) -> None:
        self._log_matrix = log_matrix.to(self.device)
        self.multipliers = stationary(self._log_matrix.exp())
