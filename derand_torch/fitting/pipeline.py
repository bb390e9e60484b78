"""The one path from rows to deterministic modules: `fit`.

Entry points differ only in where their candidates come from. The two Lightning callbacks take the same steps
as `fit`, but spread over a Trainer's hooks, since the Trainer runs the training that finds their candidates.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.boosted.smoothing import TRUSTED_ROWS, cell_sizes, smoothed
from derand_torch.fitting.calibration import calibrate
from derand_torch.fitting.evaluation import small_groups
from derand_torch.guarantees.provenance import training_record
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.progress import counted, stage
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, named_columns
from derand_torch.solvers.ensemble import Ensemble, Pool, Widen
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.margins import as_strategies_see

if TYPE_CHECKING:
    from derand_torch.fitting.thresholds import Found


def fit(
    rows: Rows,
    problem: Problem,
    width: int,
    candidates: Callable[[FitData], "Found"],
    strategy: Strategy,
    confidence: float | None = None,
    doubts: Callable[[Deterministic, Ensemble, FitData], Iterable[str]] = lambda *_: (),
) -> Deterministic:
    """The model with `width` scores a row that `strategy` makes of the best mixture of the `candidates`."""
    data = prepare(problem, width, rows)
    found = candidates(data)
    ensemble = weigh(found.pool, found.data, confidence, widen=found.widen)
    model = derandomize(ensemble, found.data, {strategy.name: strategy})[strategy.name]
    _warn(doubts(model, ensemble, found.data))
    return model


def prepare(
    problem: Problem,
    width: int,
    rows: Rows,
    get_validation: Callable[[], Rows] | None = None,
    *,
    smoothing: bool = False,
) -> FitData:
    """Compile the problem on the `rows` that it is to be met on, for `width` scores a row."""
    rows = replace(rows, labels=_without_unnamed(problem, rows.labels))
    compiled = CompiledProblem.of(problem, width, rows.labels).fitted_to(rows.labels)
    data = FitData(rows, compiled, get_validation)
    return _smoothed(data) if smoothing else data


@stage("Weighing the members")
def weigh(
    pool: Pool,
    data: FitData,
    confidence: float | None = None,
    weights_for: Callable[[Tensor], Tensor] | None = None,
    widen: Widen | None = None,
) -> Ensemble:
    """The best mixture of the candidates, or the one that a solver's `weights_for` their terms gives."""
    # These need SciPy, which deciding does not.
    from derand_torch.fitting.boosted.estimate import missed_out_of_fold
    from derand_torch.guarantees.confidence import tighten
    from derand_torch.solvers.mixing import best_mixture
    from derand_torch.solvers.review import review

    compiled = data.require_compiled("Weighing members")
    if confidence is not None:
        ensemble = tighten(pool, data, confidence, widen)
    elif pool.weights is not None:
        ensemble = Ensemble.of(pool, pool.weights)
    elif estimate := pool.estimate:
        ensemble = Ensemble.of(pool, best_mixture(estimate.compiled, estimate.terms), estimate)
    else:
        ensemble = Ensemble.of(pool, (weights_for or partial(best_mixture, compiled))(pool.terms))
    if pool.unseen is not None and confidence is None:
        _warn(missed_out_of_fold(ensemble, compiled))
    labels = (data.counted_rows or data.rows).labels
    _warn(review(ensemble, compiled, labels, data.rows_name))
    _warn(small_groups.unsupported(compiled, labels, ensemble.training_terms()))
    return ensemble


def derandomize(
    ensemble: Ensemble, data: FitData, strategies: Mapping[str, Strategy]
) -> dict[str, Deterministic]:
    seen = as_strategies_see(ensemble, data)
    models = {name: strategy.fit(*seen) for name, strategy in counted("Derandomizing", strategies.items())}
    rows = data.counted_rows or data.rows
    record = training_record(rows, ensemble.members)
    for name, model in models.items():
        check_model(name, model)
        model.origin = {**model.origin, **record}
        if data.compiled is not None:
            calibrate(model, rows)
    if data.counted_rows is not None or ensemble.margins is not None:
        _warn(small_groups.left_unmet(models, data, seen[1]))
    return models


def check_model(strategy: str, model: object) -> None:
    if not isinstance(model, Deterministic):
        raise DerandError(
            f"The strategy {strategy} returned a {type(model).__name__}. Its fit must return "
            "self.member(ensemble, index), or what another strategy's fit does."
        )


def _smoothed(data: FitData) -> FitData:
    """For members that share no cell probabilities of their own, some are fitted for this alone."""
    from derand_torch.fitting.boosted.probabilities import Cells, ScorerRecipe

    compiled = data.require_compiled("Smoothing")
    if compiled.cells.strata:
        return data
    cells = Cells(compiled, data.rows)
    smallest = cell_sizes(compiled, cells.labels).min()
    has_small_groups = cells.groups > 1 and not cells.overlap and smallest < TRUSTED_ROWS
    if data.rows.is_sample or compiled.has_fixed_costs or not has_small_groups:
        return data
    model = ScorerRecipe().fit(cells)
    probabilities = model.scorer.joined(*model.out_of_fold(cells))
    rows = smoothed(cells.rows, compiled, probabilities, compiled.cells(cells.examples), below=TRUSTED_ROWS)
    return replace(data, rows=rows, cluster_rows=data.rows, counted_rows=data.rows)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, DerandWarning, stacklevel=3)


def _without_unnamed(problem: Problem, labels: Labels) -> Labels:
    """A column that no rate names was meant to do something, so it is not dropped in silence."""
    named = {"group", *named_columns(problem)}
    if named - {"group"} - set(labels.attributes):
        return labels  # one may be a misspelling, which the error about the missing column will point out
    for name in sorted(set(labels.attributes) - named):
        hint = " For row weights, pass sample_weight=." if "weight" in name.lower() or name == "w" else ""
        message = f"No rate names the column {name!r}, so it has no effect.{hint}"
        warnings.warn(message, DerandWarning, stacklevel=3)
    return replace(labels, attributes={k: v for k, v in labels.attributes.items() if k in named})
