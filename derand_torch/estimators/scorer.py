"""A frozen scorer as a lottery over thresholds that meets a problem's constraints."""

import warnings
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.estimators import raw
from derand_torch.estimators.coin import Trial
from derand_torch.estimators.stable import Groups, Lottery
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members, Zero
from derand_torch.kernels.output import Output
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.review import review
from derand_torch.solvers.thresholds import search_thresholds


def fit_thresholds(
    scorer: Any, X: Any, y: Any, group: Any, problem: Problem, by_group: bool, positive: Any
) -> tuple[Lottery, Trial]:
    if not isinstance(problem, Problem):
        raise DerandError("problem must be a dr.Problem, such as dr.Problem(dr.equalized_odds(0.02)).")
    rows = raw.count(X)
    y = next(iter(raw.columns_in(y, rows, "y").values()))
    classes = _classes(scorer, y, positive)
    score = partial(_scores, scorer, classes[1])
    scores = score(X)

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
    compiled = CompiledProblem.of(problem, 1, labels)
    ensemble = _mixture(compiled, torch.from_numpy(scores), torch.from_numpy(side), len(names), labels)
    mixed = partial(_mixed, -ensemble.members.offsets.numpy(), ensemble.weights.numpy())
    lottery = Lottery(
        partial(_chances, score, mixed),
        classes=pd.Series(classes).to_numpy(),
        groups=Groups({name: index for index, name in enumerate(names)}, sources) if by_group else None,
    )

    def violation(decisions: np.ndarray) -> float:
        return compiled.violation(
            compiled.terms(compiled.table(torch.from_numpy(decisions)[:, None], labels))
        ).item()

    return lottery, Trial(mixed(scores, side), side if by_group else None, violation)


def _mixture(compiled: CompiledProblem, scores: Tensor, side: Tensor, sides: int, labels: Labels) -> Ensemble:
    """The scorer stays outside, so all that a member holds is its offset to the score on each side."""
    thresholds, terms = search_thresholds(compiled, scores, side, sides, labels)
    source = torch.zeros(len(terms), dtype=torch.long)
    members = Members.of([Zero(sides)], Output("binary", sides), Inputs((scores[:1],)), source, -thresholds)
    pool = Pool(members, terms, torch.ones(len(terms), dtype=torch.bool))
    ensemble = Ensemble.of(pool, best_mixture(compiled, terms))
    for message in review(ensemble, compiled, labels):
        warnings.warn(message, DerandWarning, stacklevel=4)
    return ensemble


def _chances(score: Any, mixed: Any, X: Any, group: np.ndarray | None) -> np.ndarray:
    return mixed(score(X), 0 if group is None else group)


def _mixed(thresholds: np.ndarray, weights: np.ndarray, scores: np.ndarray, side: Any) -> np.ndarray:
    positive = sum(weight * (scores > own[side]) for weight, own in zip(weights, thresholds, strict=True))
    return np.column_stack([1 - positive, positive]).clip(0, 1)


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
