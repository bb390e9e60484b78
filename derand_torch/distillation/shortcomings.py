"""What the user should hear where one cut cannot do what the ensemble does."""

import torch
from torch import Tensor

from derand_torch.distillation.steering import Shortfall
from derand_torch.distillation.task import Task
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import Sum
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import count_model
from derand_torch.strategies.auto import Auto
from derand_torch.strategies.base import FitData

NOTICEABLE_LOSS = 0.005


def shortcoming(
    margins: Tensor, task: Task, ensemble: Ensemble, data: FitData, possible: Shortfall
) -> str | None:
    """If the cut misses a constraint that the ensemble meets, or meets it only as a constant."""
    steering = task.steering
    compiled = steering.compiled
    terms = steering.terms(margins)
    own = steering.shortfall(terms)
    tolerable = possible.loss + NOTICEABLE_LOSS * compiled.goal_size
    if possible.violation > 0 or not (own.violation > 0 or (_is_constant(margins) and own.loss > tolerable)):
        return None

    fault = "One cut meets the constraints only by giving every row the same answer."
    if own.violation > 0:
        fault = f"With one cut, {_nearest(compiled, terms)}."
    causes = [_ties(margins[: len(task.weight)]), "The monotone columns also bind it. " * bool(task.orders)]
    auto = Auto().fit(ensemble, data)
    of_auto = steering.shortfall(compiled.terms(count_model(auto, compiled, data.rows)))
    remedy = "+strategy=auto (in Python, dr.Auto()) meets them, with a model that is more than one cut."
    if of_auto.violation > 0 or (own.violation == 0 and of_auto.loss >= own.loss):
        remedy = (
            "A strategy that draws by an id can split equal rows, and meet them: +strategy=hashing with "
            "dataset.key=COLUMN (in Python, dr.Hashing() with an id column in X)."
        )
    return f"{fault} {''.join(causes)}{remedy}"


def _is_constant(margins: Tensor) -> bool:
    return bool(margins.min() > 0 or margins.max() <= 0)


def _nearest(compiled: CompiledProblem, terms: Tensor) -> str:
    excess = compiled.figures(terms).excess.nan_to_num(-torch.inf)
    constraint = compiled.problem.constraints[int(excess.argmax())]
    missed = f"{constraint} is missed by {excess.max():.4f}"
    bound = Sum.of(constraint.right)
    if bound.terms:
        return missed
    value = bound.constant + excess.max() * (1 if constraint.relation == "<=" else -1)
    return f"{missed}: the nearest value that was found is {value:.4f}"


def _ties(margins: Tensor) -> str:
    """Of the two scores next to the cut, about the one that more rows have."""
    values, counts = margins.unique(return_counts=True)
    above = int(torch.searchsorted(values, 0.0, right=True))
    tied = int(counts[max(0, above - 1) : above + 1].max())
    if tied == 1:
        return ""
    return f"{tied:,} rows have the same score next to the cut, and no cut can split equal rows. "
