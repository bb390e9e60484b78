"""What a user should hear about a trained ensemble."""

import torch

from derand_torch.rates.labels import Labels
from derand_torch.rates.program import Figures, Program
from derand_torch.solvers.base import constants
from derand_torch.solvers.ensemble import Ensemble


def unmet(program: Program, figures: Figures) -> list[str]:
    """The constraints that are exceeded, worst first."""
    excess = figures.excess.nan_to_num(0.0)
    order = excess.argsort(descending=True, stable=True).tolist()
    return [f"{program.problem.constraints[i]} (by {excess[i]:.4f})" for i in order if excess[i] > 0]


def review(ensemble: Ensemble, program: Program, labels: Labels) -> list[str]:
    assert ensemble.pool is not None
    pool, terms = ensemble.pool, ensemble.training_terms()
    figures = program.figures(terms)
    if at_fault := unmet(program, figures):
        more = f"; and {len(at_fault) - 5} more" if len(at_fault) > 5 else ""
        return [
            "The constraints cannot all be met on the training rows, so this is the closest model. "
            f"Unmet: {'; '.join(at_fault[:5])}{more}. Loosen them, train longer, or use a larger model."
        ]
    constant_terms = constants(program, labels)[1]
    # A constant class that breaks the constraints is no rival, but any regression should beat the mean.
    rivals = (program.violation(constant_terms) <= 0) | (program.output.kind == "regression")
    losses = torch.where(rivals, program.loss(constant_terms), torch.inf)
    constant, best = losses.min().item(), program.loss(pool.terms).min().item()
    gain = constant - program.loss(terms).item()
    if (
        len(program.limits)
        and losses.isfinite().any()
        and gain <= max(0.1 * (constant - best), 0.02 * abs(constant))
    ):
        value = program.figures(constant_terms[losses.argmin()]).objective
        return [
            f"The model is hardly better than a constant answer: {program.problem.objective} is "
            f"{figures.objective:.4g} on the training rows, and the constant's is {value:.4g}. "
            "Loosen the constraints, merge small groups, or add features."
        ]
    return []
