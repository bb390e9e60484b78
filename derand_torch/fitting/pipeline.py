"""The steps that every door takes: candidates → ensemble → deterministic modules.

The doors differ only in where their candidates come from: snapshots of a network (`candidates`), a search for
heads on fixed scores (`searching`), or the user's hands (`given`).
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from derand_torch.errors import DerandWarning
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy


def prepare(
    problem: Problem, width: int, rows: Rows, get_validation: Callable[[], Rows] | None = None
) -> FitData:
    """Compile the problem on the `rows` that it is to be met on, for `width` scores a row."""
    rows = replace(rows, labels=_named_columns(problem, rows.labels))
    compiled = CompiledProblem.of(problem, width, rows.labels).fitted_to(rows.labels)
    return FitData(rows, compiled, get_validation)


def weigh(
    pool: Pool,
    data: FitData,
    confidence: float | None = None,
    weights_for: Callable[[Tensor], Tensor] | None = None,
) -> Ensemble:
    """The best mixture of the candidates, or the one that a solver's `weights_for` their terms gives."""
    # These need SciPy, which deciding does not.
    from derand_torch.guarantees.confidence import tighten
    from derand_torch.solvers.mixing import best_mixture
    from derand_torch.solvers.review import review

    compiled = data.require_compiled("Weighing members")
    if confidence is None:
        ensemble = Ensemble.of(pool, (weights_for or partial(best_mixture, compiled))(pool.terms))
    else:
        ensemble = tighten(pool, compiled, data.validation, confidence)
    for doubt in review(pool.terms, ensemble.pool_weights(), compiled, data.rows.labels):
        warnings.warn(doubt, DerandWarning, stacklevel=2)
    return ensemble


def derandomize(
    ensemble: Ensemble, data: FitData, strategies: Mapping[str, Strategy]
) -> dict[str, Deterministic]:
    return {name: strategy.fit(ensemble, data) for name, strategy in strategies.items()}


def _named_columns(problem: Problem, labels: Labels) -> Labels:
    """A column that no rate names was meant to do something, so it is not dropped in silence."""
    named = {"group"}.union(*columns_of(problem))
    if named - {"group"} - set(labels.attributes):
        return labels  # one may be a misspelling, which the error about the missing column will point out
    for name in sorted(set(labels.attributes) - named):
        hint = " For row weights, pass sample_weight=." if "weight" in name.lower() or name == "w" else ""
        message = f"No rate names the column {name!r}, so it has no effect.{hint}"
        warnings.warn(message, DerandWarning, stacklevel=3)
    return replace(labels, attributes={k: v for k, v in labels.attributes.items() if k in named})
