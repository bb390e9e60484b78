"""A frozen scorer as a lottery over thresholds that meets a problem's constraints."""

import warnings
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.estimators import raw
from derand_torch.estimators.hashed_rows import HashedRows, scores_alone
from derand_torch.estimators.outside import ThresholdMembers
from derand_torch.estimators.stable import Groups, Outside, StableModel
from derand_torch.fitting import pipeline
from derand_torch.fitting.thresholds import search_thresholds
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.randomized import Randomized

_MOSTLY = 0.5  # the share of contested rows beyond which the score hardly decides


def of_thresholds(
    scorer: Any,
    X: Any,
    y: Any,
    group: Any,
    problem: Problem,
    by_group: bool,
    strategy: Strategy,
    positive: Any,
) -> StableModel:
    if not isinstance(strategy, Strategy):
        raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.Hashing().")
    if not isinstance(problem, Problem):
        raise DerandError("problem must be a dr.Problem, such as dr.Problem(dr.equalized_odds(0.02)).")
    rows = raw.count(X)
    y = next(iter(raw.columns_in(y, rows, "y").values()))
    classes = _classes(scorer, y, positive)

    columns = {} if group is None else raw.columns_in(group, rows, "group")
    earlier = {name: columns.pop(name) for name in columns_of(problem)[2] if name in columns}
    sources = ["group"] if "group" in columns else list(columns)
    named = {name: [column] for name, column in columns.items()}
    named |= {"group": [columns[name] for name in sources]} if sources else {}
    found = {name: raw.factorize(parts) for name, parts in named.items()}
    problem, attributes = _numbered(problem, found)
    attributes |= {name: _class_of(column, classes, name) for name, column in earlier.items()}
    labels = Labels.of(_class_of(y, classes, "y"), attributes)

    if by_group and not sources:
        raise DerandError("by_group=True needs each row's group. Pass group=...")
    side, names = found["group"] if by_group else (np.zeros(rows, np.int64), [()])
    groups = Groups({name: index for index, name in enumerate(names)}, sources) if by_group else None
    outside = Outside(
        partial(_score_and_side, scorer, classes[1]), pd.Series(classes).to_numpy(), groups=groups
    )
    scores = torch.from_numpy(outside.scores(X, side))
    hashed = HashedRows(strategy, X)

    in_rates = {"group"}.union(*columns_of(problem))  # other columns only form the intersections
    labels = replace(labels, attributes={k: v for k, v in labels.attributes.items() if k in in_rates})
    data = pipeline.prepare(problem, 1, Rows([scores_alone(scores)], labels))
    compiled = data.require_compiled("from_scorer")
    responses = search_thresholds(compiled, scores[:, 0], torch.from_numpy(side), len(names), labels)
    members = ThresholdMembers.at(responses.parameters, hashed.grid)
    ensemble = pipeline.weigh(Pool.of(members, responses.terms), data)
    data = _with_cells(data, ensemble, strategy, hashed, X, side if by_group else None)

    applied = strategy
    if isinstance(strategy, Randomized) and strategy.seeds > 1:
        applied = replace(strategy, strict=True, seeds=1)
        data.most_draws = strategy.seeds
    (module,) = pipeline.derandomize(ensemble, data, {strategy.name: applied}).values()
    if (redraws := module.origin.get("redraws")) and redraws["miss"]:
        warnings.warn(
            f"None of {redraws['draws']} seeds meets the constraints on the training rows. The closest, "
            f"which is kept, exceeds them by {redraws['miss']:.4f}. Loosen them, or try more seeds.",
            DerandWarning,
            stacklevel=3,
        )
    return StableModel(outside, strategy, hashed, module)


def _with_cells(
    data: FitData, ensemble: Ensemble, strategy: Strategy, hashed: HashedRows, X: Any, side: np.ndarray | None
) -> FitData:
    """`data` with the cells that the strategy reads. A random draw reads only those of contested rows."""
    (inputs,) = data.rows.blocks
    assert inputs.scores is not None
    members = ensemble.members
    contested = members.contested(members(members.project(inputs)))
    if side is None and (share := contested.double().mean().item()) > _MOSTLY:
        warnings.warn(
            f"No one threshold on this score meets the constraints, so the strategy decides {share:.0%} of "
            "the rows by lot. dr.Classifier(FrozenEstimator(model)) needs no group either, and draws lots "
            "for few; or pass by_group=True.",
            DerandWarning,
            stacklevel=4,
        )
    read = contested if isinstance(strategy, Randomized) else torch.ones_like(contested)
    blocks = list(hashed.inputs(X, np.flatnonzero(read), inputs.scores, side))
    blocks += [] if read.all() else [inputs[~read]]
    labels = Labels.join([data.rows.labels[read], data.rows.labels[~read]])
    return replace(data, rows=Rows(blocks, labels), cluster_rows=hashed.cluster_rows(X))


def _score_and_side(scorer: Any, positive: Any, X: Any, side: np.ndarray | None) -> np.ndarray:
    scores = _scores(scorer, positive, X)
    return np.column_stack([scores, np.zeros(len(scores)) if side is None else side])


def _scores(scorer: Any, positive: Any, X: Any) -> np.ndarray:
    function = getattr(scorer, "predict_proba", None) or getattr(scorer, "decision_function", scorer)
    if not callable(function):
        raise DerandError(
            f"A {type(scorer).__name__} gives no scores. Pass a function of the rows, or an estimator with "
            "predict_proba or decision_function."
        )
    scores = raw.numbers(function(X), raw.count(X))
    if scores.shape[1] > 2:
        raise DerandError(f"The scorer gives {scores.shape[1]} scores a row. Thresholds need two classes.")
    if not (finite := np.isfinite(scores[:, -1])).all():
        raise DerandError(f"The score of row {int(finite.argmin())} is not a finite number.")
    # An estimator scores its second class.
    return scores[:, -1] * (1 if getattr(scorer, "classes_", [None, positive])[1] == positive else -1)


def _classes(scorer: Any, y: np.ndarray, positive: Any) -> list[Any]:
    """The negative label, then the positive one."""
    if (missing := pd.isna(y)).any():
        raise DerandError(f"y has no label in row {int(missing.argmax())}. Fill it in or remove the row.")
    classes = list(scorer.classes_) if hasattr(scorer, "classes_") else sorted(pd.unique(y))
    if len(classes) != 2:
        raise DerandError(f"Thresholds on a score need two classes, and there are {len(classes):,}.")
    if positive is not None and positive not in classes:
        raise DerandError(f"positive={positive!r} is not a label. {nearest(positive, classes)}")
    return classes[::-1] if positive == classes[0] else classes


def _class_of(column: np.ndarray, classes: list[Any], name: str) -> Tensor:
    codes, found = raw.factorize([column])
    known = [raw.name_of(label) for label in classes]
    if unknown := [label for (label,) in found if label not in known]:
        raise DerandError(f"{name} holds {unknown[0]!r}, which is not a label. {nearest(unknown[0], known)}")
    return torch.tensor([known.index(label) for (label,) in found])[codes]


def _numbered(
    problem: Problem, found: dict[str, tuple[np.ndarray, list[tuple[str, ...]]]]
) -> tuple[Problem, dict[str, Tensor]]:
    """The columns as numbers, and a copy of the problem that knows their names."""
    problem = copy(problem)
    attributes = {}
    for column, (codes, combinations) in found.items():
        names = [" & ".join(parts) for parts in combinations]
        stated = {str(code): name for code, name in enumerate(problem.levels.get(column, []))}
        if set(names) <= set(stated) and not set(names) <= set(stated.values()):  # numbered already
            names = [stated[name] for name in names]
        problem.levels = problem.levels | {column: names}
        attributes[column] = torch.from_numpy(codes)
    return problem, attributes
