"""What speaks against a fitted model. A run says it first, and a `Classifier` warns of it."""

from collections.abc import Iterator

import torch

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.heads import Heads
from derand_torch.rates.basic import error
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import constants
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.review import unmet
from derand_torch.solvers.rows import count_decisions, count_members
from derand_torch.strategies.base import FitData

BALANCED_ERROR = "0.5*fnr()+0.5*fpr()"

_SHOWN = 5e-5  # a smaller difference would vanish in the four decimals that figures have
_RARE = 0.2  # a label's share of the rows


def of_search(model: Deterministic, ensemble: Ensemble, data: FitData) -> Iterator[str]:
    """Without test rows. The pool begins with the unconstrained member, and may have out-of-fold scores."""
    compiled = data.require_compiled("A review")
    pool = ensemble.pool
    assert pool is not None and ensemble.chosen is not None
    rows = data.counted_rows or data.rows
    decided = rows.decisions(model)
    counted = compiled.figures(compiled.terms(count_decisions(decided, compiled, rows.labels)))
    missed = unmet(compiled, counted) if isinstance(model.members.bank, Heads) else []  # distill says its own
    if missed and compiled.violation(ensemble.training_terms()) <= 0:
        yield f"The model misses {missed[0]} on the training rows, which the stochastic model meets."

    judges, name = (pool.unseen, "out-of-fold") if pool.unseen else (rows, "training")
    tables = count_members(
        pool.members.subset(torch.cat([torch.tensor([0]), ensemble.chosen])), compiled, judges
    )
    free = compiled.figures(compiled.terms(tables[0]))
    own = compiled.figures(compiled.terms(ensemble.expected(tables[1:])))
    if (decided == decided[0]).all():
        constant = "The model is constant: it gives every training row the same decision."
    else:
        constant = no_better_than_constant(compiled, own, judges.labels, name)
    if constant and rare_label(compiled, rows.labels) is not None:
        yield (
            f"{constant} One label is rare, so never deciding it already gives a low error. "
            f"To count both kinds of mistake alike, set objective={BALANCED_ERROR!r}."
        )
    elif constant:
        yield constant
    if own.violation > 0 and (worse := worse_than_unconstrained(own, free, name)):
        yield worse


def no_better_than_constant(compiled: CompiledProblem, own: Figures, labels: Labels, rows_name: str) -> str:
    """One answer for everyone meets any parity, so met constraints alone say little."""
    rival = best_constant(compiled, labels)
    # One class without a right decision takes a class mean to zero, however good the model is on the rest.
    if rival is None or compiled.class_rates or gain(compiled, own.objective, rival.objective) > 0:
        return ""
    return (
        f"The model is no better than a constant answer that meets the constraints: on the {rows_name} rows "
        f"its objective is {own.objective:z.4f}, and the constant's is {rival.objective:z.4f}."
    )


def worse_than_unconstrained(own: Figures, free: Figures, rows_name: str) -> str:
    if not own.violation > free.violation + _SHOWN:
        return ""
    if own.disparity > free.disparity + _SHOWN:
        within = ", though within its limits" if own.violation <= 0 else ""
        return (
            f"On the {rows_name} rows the model is less fair than the unconstrained one{within}: "
            f"its largest gap is {own.disparity:.4f}, against {free.disparity:.4f}."
        )
    if own.violation > 0:
        return (
            f"On the {rows_name} rows the model is further from its limits than the unconstrained one: "
            f"its violation is {own.violation:.4f}, against {free.violation:z.4f}."
        )
    return ""


def rare_label(compiled: CompiledProblem, labels: Labels) -> int | None:
    """A label that the error all but ignores, where the limits would let a model decide it more often."""
    if compiled.output.kind != "binary" or compiled.problem.objective != error():
        return None
    _, terms = constants(compiled, labels)
    errors = compiled.loss(terms)  # of always the first label, and of always the second
    is_free = bool((compiled.violation(terms) <= 0).all())
    return int(errors.argmax()) if is_free and errors.min() < _RARE else None


def best_constant(compiled: CompiledProblem, labels: Labels) -> Figures | None:
    """Of those that meet the constraints."""
    _, terms = constants(compiled, labels)
    terms = terms[(compiled.violation(terms) <= 0) & compiled.loss(terms).isfinite()]
    return compiled.figures(terms[compiled.loss(terms).argmin()]) if len(terms) else None


def gain(compiled: CompiledProblem, objective: float, other: float) -> float:
    better = objective - other if compiled.problem.maximize else other - objective
    return round(better, 9)  # equal counts may be summed in another order
