"""The user's scikit-learn classifier as the model of the label."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from derand_torch.conversion.boosters import library_of
from derand_torch.conversion.fit_arguments import (
    Arguments,
    addressed,
    last_step,
    of_some_rows,
    with_validation,
)
from derand_torch.encoding.frames import as_frame, typed_feature
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.rates.labels import Labels

_FOLDS = 5
# As scikit-learn, CatBoost, and LightGBM before 4.5 hold them.
_NAMES_OF_COLUMNS = ("feature_names_in_", "feature_names_", "feature_name_")


@dataclass(frozen=True)
class OwnModel:
    """A fitted estimator.

    Attributes:
        classes: Its labels, in the order of our classes.
        encoding: What it was fitted on, if not the user's rows themselves.
        sharpness: Turns its scores into logits, if it has no probabilities.
    """

    estimator: Any
    classes: list[Any]
    encoding: Schema | None = None
    sharpness: float = 1.0

    def inputs(self, X: Any) -> Any:
        if self.encoding is None:
            return by_name(self.estimator, X)
        return self.encoding.feature_matrix(as_frame(X, self.encoding.inputs))[0]

    def probabilities(self, X: Any) -> np.ndarray:
        """`[rows, classes]`."""
        return self.probabilities_of(self.scores(self.inputs(X)))

    def scores(self, inputs: Any) -> np.ndarray:
        """Its probabilities, or else its decision function, or else its decisions: `[rows, classes]`."""
        estimator = self.estimator
        if hasattr(estimator, "predict_proba"):
            scores = estimator.predict_proba(inputs)
        elif hasattr(estimator, "decision_function"):
            scores = estimator.decision_function(inputs)
        else:
            scores = np.asarray(estimator.predict(inputs))[:, None] == np.asarray(estimator.classes_)
        scores = np.array(scores, np.float64)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        if scores.shape[1] != len(self.classes) or not np.isfinite(scores).all():
            raise DerandError(f"{name_of(estimator)} must give each row one finite score for each class.")
        return scores[:, self.order]

    def probabilities_of(self, scores: np.ndarray) -> np.ndarray:
        return (
            scores if hasattr(self.estimator, "predict_proba") else softmax(self.sharpness * scores, axis=1)
        )

    def calibrated(self, scores: np.ndarray, labels: Labels) -> "OwnModel":
        """With the sharpness under which these scores make the labels likeliest."""
        if hasattr(self.estimator, "predict_proba"):
            return self
        weight = None if labels.weight is None else labels.weight.numpy()
        unit = float(scores.std(1).mean()) or 1.0

        def loss(sharpness: float) -> float:
            likelihoods = log_softmax(sharpness / unit * scores, axis=1)
            return -np.average(likelihoods[np.arange(len(scores)), labels.y.numpy()], weights=weight)

        return replace(self, sharpness=float(minimize_scalar(loss, bounds=(1e-3, 20)).x) / unit)

    @property
    def order(self) -> list[int]:
        """The estimator's own place for each of our classes."""
        return [list(self.estimator.classes_).index(label) for label in self.classes]


def frozen(estimator: Any, classes: list[Any], X: Any, labels: Labels) -> tuple[OwnModel, np.ndarray]:
    """The model, and its probabilities for these rows."""
    model = OwnModel(estimator, classes)
    scores = model.scores(model.inputs(X))
    model = model.calibrated(scores, labels)
    return model, model.probabilities_of(scores)


def fitted(
    estimator: Any, classes: list[Any], X: Any, labels: Labels, blank: Schema, seed: int, arguments: Arguments
) -> tuple[OwnModel, np.ndarray]:
    """A copy fitted on all rows, and each row's probabilities by a copy that has not seen the row.

    `blank` is a schema that lacks only its features. `arguments` are for each copy's `fit`.
    """
    _warn_if_fitted(estimator)
    estimator = _seeded(estimator, seed)
    if "xgboost" in library_of(last_step(estimator)[0]):  # it takes no other labels
        arguments = with_validation(arguments, of_labels=partial(_numbered, sorted(classes)))
        classes = [sorted(classes).index(label) for label in classes]
    y = np.array(classes)[labels.y.numpy()]
    arguments = {**arguments, **_weight_argument(estimator, labels)}

    def fit(inputs: Any, rows: np.ndarray) -> OwnModel:
        copy = clone(estimator) if len(rows) == len(y) else _taking_unseen(estimator)
        own_y, own = y[rows], of_some_rows(arguments, rows, len(y))
        inputs = _safe_indexing(inputs, rows)
        with config_context(enable_metadata_routing=False):  # the arguments are addressed to their step
            return OwnModel(copy.fit(inputs, own_y, **addressed(copy, own, inputs, own_y)), classes)

    inputs = X.tocsr() if hasattr(X, "tocsr") else X
    order = np.arange(len(y)) if _has_own_splits(estimator) else _by_content(X, labels)
    try:
        model = fit(inputs, order)
    except (ValueError, TypeError):  # no tag says whether an estimator takes text, dates or categories
        if isinstance(estimator, Pipeline):
            raise
        encoding = replace(blank, features=[typed_feature(column) for _, column in as_frame(X).items()])
        encoded = OwnModel(estimator, classes, encoding).inputs
        inputs = encoded(X)
        arguments = with_validation(arguments, of_rows=encoded)
        model = replace(fit(inputs, order), encoding=encoding)

    scores = model.scores(inputs)
    fold = _folds(labels.y.numpy()[order])
    for each in np.unique(fold[fold >= 0]):
        held_out = order[fold == each]
        scores[held_out] = fit(inputs, order[fold != each]).scores(_safe_indexing(inputs, held_out))
    model = model.calibrated(scores, labels)
    return model, model.probabilities_of(scores)


def by_name(estimator: Any, X: Any) -> Any:
    """A frame's columns as a fitted estimator expects them, since some take any frame by position.

    Rows without column names, and those for an estimator that was fitted without, stay as they are.
    """
    if not hasattr(X, "columns") or _fitted_names(estimator) in ([], list(X.columns)):
        return X
    places = places_in(estimator, X)
    columns = list(X.columns)
    return X if places == list(range(len(columns))) else X[[columns[place] for place in places if place >= 0]]


def places_in(estimator: Any, frame: Any) -> list[int]:
    """Where the frame has each of the estimator's columns; -1 for one that its first step may do without."""
    names = _fitted_names(estimator)
    given = list(map(str, frame.columns))
    places = {name: place for place, name in enumerate(given)}
    places = {name.replace(" ", "_"): place for name, place in places.items()} | places  # as LightGBM does
    absent = [name for name in names if name not in places]
    if not names or (absent and (_are_places(names) or _are_places(given))):
        return list(range(len(given)))
    if absent and not isinstance(_first_step(estimator), ColumnTransformer | FunctionTransformer):
        raise DerandError(
            f"This {name_of(estimator)} was fitted on a column {absent[0]!r}, which X lacks. "
            f"{nearest(absent[0], [name for name in given if name not in names]) or 'Add it.'}"
        )
    return [places.get(name, -1) for name in names]


def is_one_column(X: Any) -> bool:
    """Whether each row is one text or other object, as a Pipeline with a vectorizer takes them."""
    return not np.ndim(X[0]) if isinstance(X, list | tuple) else len(X.shape) == 1


def _fitted_names(estimator: Any) -> list[str]:
    first = _first_step(estimator)
    found = (getattr(first, attribute, None) for attribute in _NAMES_OF_COLUMNS)
    return next((list(map(str, names)) for names in found if names is not None), [])


def _are_places(names: list[str]) -> bool:
    """Whether these are the names that a library makes up for an array's columns."""
    return all(name.removeprefix("Column_") == str(place) for place, name in enumerate(names))


def _first_step(estimator: Any) -> Any:
    steps, last = steps_of(estimator)
    first = steps[0] if steps else last
    return first if first is estimator else _first_step(first)


def steps_of(estimator: Any) -> tuple[list[Any], Any]:
    """The transformers, and the classifier after them."""
    if isinstance(estimator, FrozenEstimator):
        return steps_of(estimator.estimator)
    if hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_)
    if not isinstance(estimator, Pipeline):
        return [], estimator
    later, last = steps_of(estimator[-1])
    return [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")] + later, last


def name_of(estimator: Any) -> str:
    return type(steps_of(estimator)[1]).__name__


def _warn_if_fitted(estimator: Any) -> None:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return
    warnings.warn(
        f"This {type(estimator).__name__} is fitted already, but a copy is fitted again. To use it as it is, "
        "pass sklearn.frozen.FrozenEstimator(model).",
        DerandWarning,
        stacklevel=4,
    )


def _seeded(estimator: Any, seed: int) -> Any:
    settings = estimator.get_params()
    unset = [name for name in settings if name.split("__")[-1] == "random_state" and settings[name] is None]
    return clone(estimator).set_params(**dict.fromkeys(unset, seed % 2**31))


def _taking_unseen(estimator: Any) -> Any:
    """A copy whose encoders take a category that is only in the rows held out."""
    copy = clone(estimator)
    for step in copy.get_params().values():
        if isinstance(step, OneHotEncoder) and step.handle_unknown == "error":
            step.set_params(handle_unknown="ignore")
        if isinstance(step, OrdinalEncoder) and step.handle_unknown == "error":
            step.set_params(handle_unknown="use_encoded_value", unknown_value=-1)
    return copy


def _weight_argument(estimator: Any, labels: Labels) -> Arguments:
    if labels.weight is None:
        return {}
    if not has_fit_parameter(last_step(estimator)[0], "sample_weight"):
        message = f"{name_of(estimator)} takes no sample_weight, so the weights count in the rates alone."
        warnings.warn(message, DerandWarning, stacklevel=4)
        return {}
    return {"sample_weight": labels.weight.numpy()}


def _numbered(classes: list[Any], labels: Any) -> np.ndarray:
    places = pd.Index(classes, dtype=object).get_indexer(pd.Index(np.ravel(labels), dtype=object))
    if (places < 0).any():
        raise DerandError(f"The labels for early stopping must be among those of y, which are {classes}.")
    return places


def _by_content(X: Any, labels: Labels) -> np.ndarray:
    """An order of the rows that looks random, and is the same however they came."""
    frame = pd.DataFrame({"text": list(X)}) if is_one_column(X) else as_frame(X)
    frame = frame.astype({name: float if kind.kind in "biuf" else str for name, kind in frame.dtypes.items()})
    content = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    return np.lexsort([*labels.sort_keys(), content])


def _has_own_splits(estimator: Any) -> bool:
    """Whether a `cv` of the user's may split rows by their place, as `TimeSeriesSplit` does."""
    splits = (value for name, value in estimator.get_params().items() if name.split("__")[-1] == "cv")
    return not all(isinstance(each, Integral | None) for each in splits)


def _folds(y: np.ndarray) -> np.ndarray:
    """Each class is spread evenly. A class's only row is in none, since every fit needs every class."""
    return np.where(np.bincount(y)[y] > 1, y.argsort(kind="stable").argsort() % _FOLDS, -1)
