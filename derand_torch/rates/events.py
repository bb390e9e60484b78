"""What is counted of a decision: a head's positive, a class, or a regression's squared error and bins."""

import torch
from torch import Tensor

from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, rates_of


def edges_of(problem: Problem) -> tuple[float, ...]:
    """The inner edges of the bins that a regression's rates name."""
    ends = (end for rate in rates_of(problem) if rate.definition.regression for end in rate.arguments)
    return tuple(sorted({float(end) for end in ends if 0 < float(end) < 1}))


def count_events(output: Output, edges: tuple[float, ...]) -> int:
    return 1 + len(edges) if output.kind == "regression" else output.width


def events_of(output: Output, edges: tuple[float, ...], decisions: Tensor, y: Tensor) -> Tensor:
    """Decisions `[rows, models, ...]` to events `[rows, models, E]`."""
    value = output.indicators(decisions)
    if output.kind != "regression":
        return value
    rounded = value.float()  # predictions are float32, so one of 0.7 must count as at the edge 0.7
    return torch.cat([(value - y[:, None, None]).square(), *((rounded >= e).double() for e in edges)], dim=2)
