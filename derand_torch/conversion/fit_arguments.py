"""Hands further arguments of `fit`, such as `eval_set`, to the user's estimator and to each fold's copy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from derand_torch.errors import DerandError

# Rows for early stopping, in the words of XGBoost, LightGBM, CatBoost and scikit-learn.
_PAIRS = "eval_set"
_ROWS = ("eval_X", "X_val")
_LABELS = ("eval_y", "y_val")

Arguments = Mapping[str, Any]
Change = Callable[[Any], Any]


def is_search(estimator: Any) -> bool:
    return hasattr(estimator, "refit") and hasattr(estimator, "estimator")


def last_step(estimator: Any) -> tuple[Any, str]:
    """Of an unfitted Pipeline or search: its classifier, and the prefix that addresses arguments to it."""
    if isinstance(estimator, Pipeline):
        last, prefix = last_step(estimator[-1])
        return last, f"{estimator.steps[-1][0]}__{prefix}"
    return last_step(estimator.estimator) if is_search(estimator) else (estimator, "")


def _same(value: Any) -> Any:
    return value


def with_validation(
    arguments: Arguments, of_rows: Change = _same, of_labels: Change = _same
) -> dict[str, Any]:
    """The arguments, with the rows and labels for early stopping changed as the training ones are."""

    def changed(name: str, value: Any) -> Any:
        if name == _PAIRS and isinstance(value, tuple | list):
            is_one_pair = not isinstance(value[0], tuple | list) if value else False
            return [
                (of_rows(rows), of_labels(labels)) for rows, labels in ([value] if is_one_pair else value)
            ]
        if value is None or name not in (*_ROWS, *_LABELS):
            return value
        change = of_rows if name in _ROWS else of_labels
        return tuple(map(change, value)) if isinstance(value, tuple) else change(value)

    return {name: changed(name, value) for name, value in arguments.items()}


def of_some_rows(arguments: Arguments, rows: np.ndarray, count: int) -> dict[str, Any]:
    """An argument with one entry for each of the `count` training rows keeps those of `rows`."""

    def is_by_row(name: str, value: Any) -> bool:
        is_validation = "eval" in name.rpartition("__")[2] or name.endswith("_val")
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        return not is_validation and shape[:1] == (count,)

    return {
        name: _safe_indexing(value, rows) if is_by_row(name, value) else value
        for name, value in arguments.items()
    }


def addressed(estimator: Any, arguments: Arguments, X: Any, y: np.ndarray) -> dict[str, Any]:
    """For `estimator.fit(X, y)`. An argument that names no step goes to the classifier.

    Its rows for early stopping first pass through a Pipeline's other steps, which scikit-learn leaves undone.
    """
    _, prefix = last_step(estimator)
    if prefix and any(arguments.get(name) is not None for name in (_PAIRS, *_ROWS)):
        arguments = with_validation(arguments, of_rows=_preparation(estimator, X, y))
    is_for_search = {"groups"} if is_search(estimator) else set()
    return {
        name if "__" in name or name in is_for_search else prefix + name: value
        for name, value in arguments.items()
    }


def _preparation(estimator: Any, X: Any, y: np.ndarray) -> Change:
    steps = []
    while isinstance(estimator, Pipeline):
        steps += [step for _, step in estimator.steps[:-1]]
        estimator = estimator[-1]
    if last_step(estimator)[1]:
        raise DerandError(
            "The rows for early stopping cannot pass through a Pipeline that is inside a search. "
            "Put the search in the Pipeline's last step, or pass its best_estimator_."
        )
    named = [(str(place), step) for place, step in enumerate([*steps, "passthrough"])]
    fitted = clone(Pipeline(named)).fit(X, y)
    return fitted.transform
