"""The course of a training, under the names that loggers get."""

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem

_LOGGED_MULTIPLIERS = 50


class History:
    """`points` has the objective, violation and multipliers of each candidate; `multipliers` the latest."""

    def __init__(self) -> None:
        self.points: list[dict[str, float]] = []
        self.multipliers = torch.zeros(0, dtype=torch.float64)

    def add(
        self, step: int, compiled: CompiledProblem, terms: Tensor, multipliers: Tensor
    ) -> dict[str, float]:
        figures = compiled.figures(terms)
        self.multipliers = multipliers
        point = {
            "step": step,
            "snapshot/objective": figures.objective,
            "snapshot/violation": figures.violation,
        }
        logged = self.multipliers[:_LOGGED_MULTIPLIERS].tolist()
        self.points.append(point | {f"multiplier/{index}": value for index, value in enumerate(logged)})
        return self.points[-1]
