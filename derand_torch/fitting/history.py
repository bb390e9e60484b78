"""The course of a training, under the names that loggers get."""

from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem

_LOGGED_MULTIPLIERS = 50


def history_point(
    step: int, compiled: CompiledProblem, terms: Tensor, multipliers: Tensor
) -> dict[str, float]:
    """One candidate's objective and violation, and the multipliers that it responds to."""
    figures = compiled.figures(terms)
    point = {"step": step, "snapshot/objective": figures.objective, "snapshot/violation": figures.violation}
    logged = multipliers[:_LOGGED_MULTIPLIERS].tolist()
    return point | {f"multiplier/{index}": value for index, value in enumerate(logged)}
