"""What a user should hear about a trained ensemble."""

import torch

from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import constants
from derand_torch.solvers.ensemble import Ensemble

_RETRAINING = (
    " To keep a saved model's decisions, retrain from it with model.previous and model.max_flips "
    "(in dr.Classifier, previous= and max_flips=)."
)


def unmet(compiled: CompiledProblem, figures: Figures) -> list[str]:
    """The constraints that are exceeded, worst first."""
    excess = figures.excess.nan_to_num(0.0)
    order = excess.argsort(descending=True, stable=True).tolist()
    constraints = compiled.problem.constraints
    return [f"{constraints[i]} ({compiled.miss(figures, i, 4)})" for i in order if excess[i] > 0]


def _as_weighed(ensemble: Ensemble) -> Figures | None:
    """The figures of an ensemble that was weighed on other rows than the training rows alone."""
    margins = ensemble.margins
    if margins is None:
        return None
    return margins.compiled.figures(ensemble.expected(margins.terms[ensemble.chosen]))


def review(ensemble: Ensemble, compiled: CompiledProblem, labels: Labels, rows_name: str) -> list[str]:
    """Doubts about an ensemble that came from training."""
    assert ensemble.pool is not None
    terms = ensemble.training_terms()
    figures = compiled.figures(terms)
    if at_fault := unmet(compiled, _as_weighed(ensemble) or figures):
        more = f"; and {len(at_fault) - 5} more" if len(at_fault) > 5 else ""
        advice = _RETRAINING * any(fault.startswith("churn(") for fault in at_fault)
        return [
            f"The constraints cannot all be met on the {rows_name} rows, so this is the closest model. "
            f"Unmet: {'; '.join(at_fault[:5])}{more}.{advice}"
        ]
    constant_terms = constants(compiled, labels)[1]
    # A constant class that breaks the constraints is no rival, but any regression should beat the mean.
    rivals = (compiled.violation(constant_terms) <= 0) | (compiled.output.kind == "regression")
    losses = torch.where(rivals, compiled.loss(constant_terms), torch.inf)
    constant = losses.min().item()
    best = compiled.loss(ensemble.pool.terms).min().item()
    gain = constant - compiled.loss(terms).item()
    # Where a constant is the best model without constraints, as for tpr(), its lead is no gain to be had.
    within_reach = constant - best if best < compiled.loss(constant_terms).min() else 0.0
    negligible = max(0.1 * within_reach, 0.02 * abs(constant))
    if len(compiled.limits) and losses.isfinite().any() and gain <= negligible:
        value = compiled.figures(constant_terms[losses.argmin()]).objective
        return [
            f"The model is hardly better than a constant answer: {compiled.problem.objective} is "
            f"{figures.objective:.4g} on the {rows_name} rows, and the constant's is {value:z.4g}."
        ]
    return []
