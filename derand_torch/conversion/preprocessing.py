"""Follows a table's columns through the steps that prepare them for a model."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from derand_torch.encoding.features import Scalar
from derand_torch.encoding.frames import common_values
from derand_torch.errors import DerandError
from derand_torch.tables.text import as_text

Step = Callable[[np.ndarray], np.ndarray]

_Scaler = StandardScaler | RobustScaler | MaxAbsScaler | MinMaxScaler
_NAN = object()


class Unconvertible(DerandError):
    """Its message says what about the estimator has no form that can be saved."""


@dataclass(frozen=True)
class Reading:
    """One input of a model, as a function of one `column` of the table.

    Unless it looks up `levels`, it is a straight line that does not fall, but for missing values.

    Attributes:
        dtype: The type of its numbers, in which a later step does its arithmetic.
        exact: Whether a level is found only as it is spelled.
        closed: Whether any other value is an error.
    """

    column: int
    dtype: Any = np.float64
    steps: tuple[Step, ...] = ()
    levels: tuple[Any, ...] | None = None
    exact: bool = True
    closed: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            for step in self.steps:
                values = step(values)
        return values

    def then(self, step: Step) -> "Reading":
        return replace(self, steps=(*self.steps, step))

    def looked_up(self, levels: Sequence[Any], numbers: Sequence[float], other: float) -> "Reading":
        table = {_key(level): number for level, number in zip(levels, numbers, strict=True)}
        found = self.then(lambda values: np.array([table.get(_key(each), other) for each in values], float))
        return replace(found, dtype=np.float64, levels=tuple(levels) if self.levels is None else self.levels)


def through(step: Any, readings: list[Reading]) -> list[Reading]:
    """What a fitted scikit-learn transformer makes of these inputs."""
    match step:
        case None | "passthrough" | FunctionTransformer(func=None):
            return readings
        case "drop":
            return []
        case FrozenEstimator():
            return through(step.estimator, readings)
        case Pipeline():
            for _, each in step.steps:
                readings = through(each, readings)
            return readings
        case ColumnTransformer(transformer_weights=None):
            inputs = step._transformer_to_input_indices
            parts = [(each, [readings[i] for i in inputs[name]]) for name, each, _ in step.transformers_]
            return [reading for each, own in parts if own for reading in through(each, own)]
        case SelectorMixin():
            return [readings[place] for place in step.get_support(indices=True)]
        case SimpleImputer() if pd.isna(step.missing_values):
            return _imputed(step, _as_floats(readings))
        case OneHotEncoder(min_frequency=None, max_categories=None):
            return _one_hot(step, readings)
        case OrdinalEncoder(min_frequency=None, max_categories=None):
            return [_ordinal(step, *pair) for pair in zip(readings, step.categories_, strict=True)]
        case StandardScaler() | RobustScaler() | MaxAbsScaler() | MinMaxScaler():
            if not getattr(step, "clip", False):
                return [
                    each.then(partial(_scaled, _of_column(step, place), each.dtype))
                    for place, each in enumerate(_as_floats(readings))
                ]
    raise _not_converted(step)


def require_known_step(step: Any) -> None:
    """What `through` would refuse for its class alone. The step need not be fitted."""
    match step:
        case Pipeline(steps=parts) | ColumnTransformer(transformers=parts):
            for _, each, *_ in [*parts, ("remainder", getattr(step, "remainder", None))]:
                require_known_step(each)
        case FrozenEstimator():
            require_known_step(step.estimator)
        case None | str() | FunctionTransformer(func=None) | SelectorMixin() | SimpleImputer():
            pass
        case _ if not isinstance(step, OneHotEncoder | OrdinalEncoder | _Scaler):
            raise _not_converted(step)


def _not_converted(step: Any) -> Unconvertible:
    return Unconvertible(f"its step {' '.join(repr(step).split())} is not one that is converted")


def encoded(features: Sequence[Any], frame: pd.DataFrame) -> list[Reading]:
    """Our own features as readings."""
    readings = []
    for column, feature in enumerate(features):
        if isinstance(feature, Scalar):
            steps = (partial(_standardised, feature, place) for place in range(len(feature.names)))
            readings += [Reading(column).then(step) for step in steps]
            continue
        values = {as_text(value): value for value in common_values(frame.iloc[:, column])}
        readings += _indicators(Reading(column, exact=False), [*values.values(), np.nan])
    return readings


def _key(value: Any) -> Any:
    """scikit-learn's encoders tell `None` from NaN, and one NaN does not equal another."""
    return _NAN if value is not None and pd.isna(value) else value


def _standardised(feature: Scalar, place: int, values: np.ndarray) -> np.ndarray:
    return feature.standardise(values)[0][:, place].astype(np.float32).astype(np.float64)


def _as_floats(readings: list[Reading]) -> list[Reading]:
    """A step makes one array of its inputs, which is of float32 only if that is their common type."""
    is_single = np.result_type(*{reading.dtype for reading in readings}) == np.float32
    return [replace(reading, dtype=np.float32 if is_single else np.float64) for reading in readings]


def _of_column(scaler: Any, place: int) -> Any:
    """A copy of the scaler that takes one of its columns."""
    narrow = copy(scaler)
    vars(narrow).pop("feature_names_in_", None)
    for name, learnt in vars(narrow).items():
        if isinstance(learnt, np.ndarray):
            setattr(narrow, name, learnt[[place]])
    narrow.n_features_in_ = 1
    return narrow


def _scaled(scaler: Any, dtype: Any, values: np.ndarray) -> np.ndarray:
    """By the scaler itself, so with its rounding."""
    if values.dtype == object:
        raise Unconvertible("it reads a column that it has scaled as categories")
    with config_context(assume_finite=True):
        return np.asarray(scaler.transform(values.astype(dtype)[:, None]), np.float64)[:, 0]


def _imputed(imputer: SimpleImputer, readings: list[Reading]) -> list[Reading]:
    pairs = zip(readings, imputer.statistics_, strict=True)
    filled = [
        reading.then(partial(_filled, fill, reading.dtype)) for reading, fill in pairs if not pd.isna(fill)
    ]
    flagged = imputer.indicator_.features_ if imputer.add_indicator else []
    return filled + [readings[place].then(lambda values: _is_nan(values) * 1.0) for place in flagged]


def _filled(fill: Any, dtype: Any, values: np.ndarray) -> np.ndarray:
    return np.where(_is_nan(values), fill if values.dtype == object else float(dtype(fill)), values)


def _is_nan(values: np.ndarray) -> np.ndarray:
    """Not `None`, which the imputer leaves among texts."""
    return values != values


def _one_hot(encoder: OneHotEncoder, readings: list[Reading]) -> list[Reading]:
    dropped = [None] * len(readings) if encoder.drop_idx_ is None else encoder.drop_idx_
    return [
        indicator
        for reading, levels, left_out in zip(readings, encoder.categories_, dropped, strict=True)
        for place, indicator in enumerate(_indicators(reading, levels.tolist()))
        if place != left_out
    ]


def _indicators(reading: Reading, levels: list[Any]) -> list[Reading]:
    coded = reading.looked_up(levels, range(len(levels)), -1)
    return [coded.then(partial(_is, code)) for code in range(len(levels))]


def _is(code: int, codes: np.ndarray) -> np.ndarray:
    return (codes == code) * 1.0


def _ordinal(encoder: OrdinalEncoder, reading: Reading, levels: np.ndarray) -> Reading:
    codes = np.where(_is_nan(levels), encoder.encoded_missing_value, np.arange(len(levels)))
    unknown = np.nan if encoder.unknown_value is None else encoder.unknown_value
    return reading.looked_up(levels.tolist(), codes.tolist(), unknown)
