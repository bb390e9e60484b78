"""A linear model or boosted trees, with the steps before it, as our encoding and one of our kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model._base import LinearClassifierMixin

from derand_torch.conversion.boosters import Booster, booster_of, is_booster
from derand_torch.conversion.checking import check_conversion
from derand_torch.conversion.fit_arguments import is_search
from derand_torch.conversion.monotone import Inherited, inherited
from derand_torch.conversion.preprocessing import (
    Reading,
    Step,
    Unconvertible,
    encoded,
    require_known_step,
    through,
)
from derand_torch.conversion.user_estimator import OwnModel, is_one_column, name_of, places_in, steps_of
from derand_torch.encoding.features import MAX_LEVELS, Feature, Levels, Ranks, Scalar, values_in
from derand_torch.encoding.frames import as_frame, common_values, type_of
from derand_torch.encoding.inheritance import completed, widened
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.fitting.boosted.histogram_trees import RawTest
from derand_torch.fitting.boosted.trees import MAX_MASK_BYTES, Node, compile_forest
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.heads import LabelModel, LinearLogits, TreeLogits
from derand_torch.kernels.projection import Grid
from derand_torch.tables.text import as_text

_TREE_TOLERANCE = 1e-4
_LINEAR_TOLERANCE = 1e-3  # exact products round the features to about a millionth of their range
_QUANTILES = 64  # further edges, so that the group's trees can use what the label's did not
_UNSEEN = object()
_SIGN = np.int64(-(2**63))


@dataclass(frozen=True)
class Converted:
    features: list[Feature]
    kernel: LabelModel
    monotone: Inherited = field(default_factory=Inherited)


@dataclass(frozen=True)
class _Coded:
    """A column's encoding, and for each of its codes a raw value that has it."""

    feature: Levels | Ranks
    examples: np.ndarray

    @staticmethod
    def ranked(feature: Ranks) -> "_Coded":
        return _Coded(feature, np.array([np.nan, *feature.edges, np.inf]))

    def widened(self, earlier: Sequence[Feature]) -> "_Coded":
        """The estimator has not seen the levels that this adds."""
        feature = widened(self.feature, earlier)
        if isinstance(feature, Ranks):
            return _Coded.ranked(feature)
        added = len(feature.names) - len(self.feature.names)
        return _Coded(feature, np.insert(self.examples, -1, np.full(added, _UNSEEN)))


def convert(model: OwnModel, X: Any, blank: Schema, earlier: Sequence[Feature] = ()) -> Converted:
    """The same probabilities from our kernels, as checked on these and made-up rows; or `Unconvertible`.

    The features are widened to hold the `earlier` ones, and those without a counterpart come last.
    """
    steps, last = steps_of(model.estimator)
    if is_one_column(X):
        raise Unconvertible("it reads one text or object a row, and not a table")
    frame = as_frame(X)
    if model.encoding is not None:
        readings = encoded(model.encoding.features, frame)
    else:
        types = [_number_type(dtype) for dtype in frame.dtypes]
        readings = [Reading(column, types[column]) for column in places_in(model.estimator, frame)]
    inputs = model.inputs(X)
    try:
        for step in steps:
            readings = through(step, readings)
            inputs = step.transform(inputs)
        if len(readings) != np.shape(inputs)[1]:
            raise Unconvertible("its steps give other columns than their conversion does")
        if booster := booster_of(last, inputs):
            converted = _trees(booster, readings, frame, model.order, earlier)
            sign = 1 if model.order[0] == 0 else -1
            converted = replace(converted, monotone=inherited(last, readings, list(frame.columns), sign))
        else:
            converted = _linear(*_coefficients(model, last), readings, frame, earlier)
    except (AttributeError, LookupError, UnicodeError) as error:
        raise Unconvertible(
            f"this {name_of(last)} is stored in a way that is not known ({error!r})"
        ) from error
    schema = replace(blank, features=converted.features)
    check_conversion(model, X, schema, converted.kernel, _TREE_TOLERANCE if booster else _LINEAR_TOLERANCE)
    return converted


def require_known_parts(estimator: Any) -> None:
    """What `convert` would refuse for its class alone, found before the estimator is fitted."""
    steps, last = steps_of(estimator)
    for step in steps:
        require_known_step(step)
    is_linear = isinstance(last, LinearClassifierMixin) or getattr(last, "kernel", None) == "linear"
    if is_search(last):
        require_known_parts(last.estimator)
    elif not (is_linear or hasattr(last, "coef_") or is_booster(last)):
        raise _not_converted(last)


def _not_converted(last: Any) -> Unconvertible:
    return Unconvertible(f"a {name_of(last)} is not among the models that are converted")


def _number_type(dtype: Any) -> Any:
    return dtype.type if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else np.float64


def _coefficients(model: OwnModel, last: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights `[classes, inputs]` and the biases of a linear model's logits."""
    if not (hasattr(last, "coef_") and hasattr(last, "intercept_")):
        raise _not_converted(last)
    weight = np.atleast_2d(last.coef_.toarray() if hasattr(last.coef_, "toarray") else last.coef_)
    both = np.column_stack([weight, np.broadcast_to(last.intercept_, len(weight))]).astype(np.float64)
    if len(both) == 1:
        both = np.vstack([np.zeros_like(both), both])
    both = model.sharpness * both[model.order]
    return both[:, :-1], both[:, -1]


def _linear(
    weight: np.ndarray,
    bias: np.ndarray,
    readings: list[Reading],
    frame: pd.DataFrame,
    earlier: Sequence[Feature],
) -> Converted:
    """The logits are `weight` `[classes, readings]` times the readings, plus `bias`."""
    features: list[Feature] = []
    parts = []
    for column, places in _places(readings, frame).items():
        own = [readings[place] for place in places]
        logits = partial(_weighted, weight[:, places], own)
        cells = frame.iloc[:, column]
        levels = _levels_of(own, cells)
        if levels is not None:
            coded = _levels(cells, levels, own).widened(earlier)
            features.append(coded.feature)
            values = np.nan_to_num(logits(coded.examples))
        else:
            scalar = widened(Scalar.fit(cells, _numeric_type(cells)), earlier)
            values = logits(np.array([scalar.mean, scalar.mean + scalar.scale, np.nan]))
            # Missing values have a flag wherever the steps fill them in.
            flagged = scalar.flagged or bool(own and np.isfinite(values).all())
            features.append(replace(scalar, flagged=flagged))
            values = np.nan_to_num(values[:, : 2 + flagged])
        bias = bias + values[:, 0]  # where all of the column's features are zero
        parts.append(values[:, 1:] - values[:, :1])

    features = completed(features, earlier)
    unread = sum(len(feature.names) for feature in features[len(parts) :])
    parts.append(np.zeros((len(weight), unread)))
    blocks = (feature.encode(frame[feature.column])[0] for feature in features)
    largest = np.concatenate([np.abs(block).max(0) for block in blocks]).astype(np.float32)
    grid = Grid.fit(torch.from_numpy(largest)[None])
    directions = grid.directions(torch.from_numpy(np.concatenate(parts, axis=1)))
    return Converted(features, LinearLogits(grid, directions.weight, directions.unit, torch.from_numpy(bias)))


def _trees(
    booster: Booster,
    readings: list[Reading],
    frame: pd.DataFrame,
    order: list[int],
    earlier: Sequence[Feature],
) -> Converted:
    """Every test becomes one on a column's codes. `order` picks the classes from the booster's own."""
    readings = [_as_read(booster, place, reading) for place, reading in enumerate(readings)]
    tests: dict[int, list[RawTest]] = defaultdict(list)

    def collect(test: RawTest) -> tuple[int, float]:
        tests[test.column].append(test)
        return 0, 0.0

    booster.trees(collect)
    coded = [
        _coded(frame.iloc[:, column], [(readings[place], tests[place]) for place in places], booster).widened(
            earlier
        )
        for column, places in _places(readings, frame).items()
    ]
    features: list[Feature] = [each.feature for each in coded]
    starts = list(accumulate((len(feature.names) for feature in features), initial=0))
    ranked = {column: each for column, each in enumerate(features) if isinstance(each, Ranks)}
    hot = [column for column in range(len(features)) if column not in ranked]
    numbers = torch.tensor([starts[column] for column in ranked], dtype=torch.long)
    columns = Columns(numbers, [[starts[column], len(features[column].names)] for column in hot])
    place_of = {column: place for place, column in enumerate([*ranked, *hot])}
    examples = {
        place: readings[place](coded[readings[place].column].examples) for place in tests if tests[place]
    }

    def translate(test: RawTest) -> tuple[int, float | np.ndarray]:
        codes = np.flatnonzero(_goes_left(test, examples[test.column], booster))
        are_lowest = not len(codes) or codes[-1] == len(codes) - 1
        return place_of[readings[test.column].column], len(codes) - 0.5 if are_lowest else codes

    outputs = booster.trees(translate)
    first: list[list[Node]] = [[0.0]] if len(outputs) == 1 else []
    steps = np.array([feature.step for feature in ranked.values()] + [1.0] * len(hot))
    try:
        forest = compile_forest([(first + outputs)[label] for label in order], columns, steps)
    except DerandError:
        raise Unconvertible(f"its trees would take over {MAX_MASK_BYTES // 2**20} MB as tables") from None
    return Converted(completed(features, earlier), TreeLogits(forest))


def last_at_most(rising: Callable[[np.ndarray], np.ndarray], limits: np.ndarray) -> np.ndarray:
    """For each limit, the greatest float64 whose value is within it, by bisection over all floats.

    >>> last_at_most(np.floor, np.array([-2.0, 0.5])).tolist()
    [-1.0000000000000002, 0.9999999999999999]
    """

    def floats(ranks: np.ndarray) -> np.ndarray:
        return np.where(ranks < 0, -ranks | _SIGN, ranks).view(np.float64)

    infinity = np.array(np.inf).view(np.int64)
    low = np.full(len(limits), -infinity)
    high = np.full(len(limits), infinity + 1)
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        within = rising(floats(middle)) <= limits
        low = np.where(within, middle, low)
        high = np.where(within, high, middle)
    return floats(low)


def _places(readings: list[Reading], frame: pd.DataFrame) -> dict[int, list[int]]:
    """For every column, which of the readings are of it."""
    places: dict[int, list[int]] = {column: [] for column in range(frame.shape[1])}
    for place, reading in enumerate(readings):
        places[reading.column].append(place)
    return places


def _weighted(weight: np.ndarray, readings: list[Reading], values: np.ndarray) -> np.ndarray:
    return weight @ np.array([reading(values) for reading in readings], float).reshape(-1, len(values))


def _numeric_type(cells: pd.Series) -> str:
    """For a column that the estimator reads as numbers, whatever its type."""
    return "number" if type_of(cells) == "category" else type_of(cells)


def _levels_of(readings: list[Reading], cells: pd.Series) -> list[Any] | None:
    """The values that the readings tell apart, or None if the column is one of numbers."""
    if not readings:
        return [] if type_of(cells) == "category" else None
    known = {id(reading.levels): reading.levels for reading in readings if reading.levels is not None}
    if known and any(reading.levels is None for reading in readings):
        raise Unconvertible(f"it reads column {cells.name!r} both as numbers and as categories")
    return [level for levels in known.values() for level in levels] if known else None


def _levels(cells: pd.Series, known: list[Any], readings: list[Reading]) -> _Coded:
    values: dict[str | None, Any] = {as_text(value): value for value in known if not pd.isna(value)}
    if len(values) > MAX_LEVELS:
        raise Unconvertible(
            f"column {cells.name!r} has {len(values):,} categories, and the limit is {MAX_LEVELS:,}"
        )
    exact = any(isinstance(value, str) for value in known) and all(reading.exact for reading in readings)
    for value in common_values(cells)[: MAX_LEVELS - len(values)]:
        values.setdefault(as_text(value), value)
    if (exact or any(value is None for value in known)) and any(map(_tells_none_from_nan, readings)):
        values[None] = None
        exact = True
    examples = np.fromiter([_UNSEEN, *values.values(), np.nan], object)
    closed = any(reading.closed for reading in readings)
    return _Coded(Levels(str(cells.name), list(values), exact, closed), examples)


def _tells_none_from_nan(reading: Reading) -> bool:
    of_none, of_nan = reading(np.array([None, np.nan], object))
    if of_none is None:  # it reaches the trees as it is
        return any(level is None for level in reading.levels or ())
    return not np.array_equal(of_none, of_nan, equal_nan=True)


def _as_read(booster: Booster, place: int, reading: Reading) -> Reading:
    if (levels := booster.categories.get(place)) is not None:
        return replace(reading, closed=booster.closed).looked_up(levels, range(len(levels)), np.nan)
    for rounding in booster.roundings:
        reading = reading.then(partial(_unless_categories, rounding))
    return reading


def _unless_categories(step: Step, values: np.ndarray) -> np.ndarray:
    return values if values.dtype == object else step(values)


def _coded(cells: pd.Series, used: list[tuple[Reading, list[RawTest]]], booster: Booster) -> _Coded:
    """An encoding in which all values with one code get the same answers from the tests."""
    readings = []
    for reading, tests in used:
        named = [category for test in tests for category in _categories(test)]
        if named and reading.levels is None and not booster.whole:
            reading = replace(reading, levels=tuple(named))
        if tests:
            readings.append(reading)
    if (levels := _levels_of(readings, cells)) is not None:
        return _levels(cells, levels, readings)

    type = _numeric_type(cells)
    values = values_in(cells, type)
    present = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    around_missing = [] if np.isnan(booster.missing) else _around(booster.missing)
    edges = [_between_quantiles(present)]
    for reading, tests in used:
        if tests:
            limits = [test.threshold for test in tests if test.threshold is not None] + around_missing
            codes = {code for test in tests for code in _categories(test)}
            limits += [
                limit for code in codes for end in (code - 1, code, code + 1) for limit in _around(end)
            ]
            edges.append(last_at_most(reading, np.unique(limits)))
    distinct = np.unique(np.concatenate(edges))
    distinct = distinct[distinct < np.inf]
    feature = Ranks(str(cells.name), type, distinct.tolist(), float(present.min()), float(present.max()))
    return _Coded.ranked(feature)


def _categories(test: RawTest) -> list[Any]:
    return [category for side in (test.left, test.right) if side is not None for category in side.tolist()]


def _around(number: float) -> list[float]:
    """The limits that tell it from the numbers on either side."""
    return [np.nextafter(number, -np.inf), number]


def _between_quantiles(values: np.ndarray) -> np.ndarray:
    """Never on a value, which a file may then hold with fewer digits."""
    distinct, counts = np.unique(values, return_counts=True)
    below = np.searchsorted(counts.cumsum() / len(values), np.arange(_QUANTILES) / _QUANTILES)
    below = np.unique(np.concatenate([below, below - 1]))
    below = below[(below >= 0) & (below < len(distinct) - 1)]
    return distinct[below] / 2 + distinct[below + 1] / 2


def _goes_left(test: RawTest, values: np.ndarray, booster: Booster) -> np.ndarray:
    codes = booster.whole(values) if booster.whole else values
    if test.left is not None and test.right is not None:
        return ~_among(codes, test.right) if test.missing_goes_left else _among(codes, test.left)
    decided = values <= test.threshold if test.right is None else ~_among(codes, test.right)
    return np.where(pd.isna(values) | (values == booster.missing), test.missing_goes_left, decided)


def _among(values: np.ndarray, categories: np.ndarray) -> np.ndarray:
    known = set(categories.tolist())
    return np.array([value in known for value in values.tolist()])
