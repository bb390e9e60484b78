"""A conversion against the estimator's own predictions, on the given rows and on harder, made-up ones."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch

from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.conversion.user_estimator import OwnModel
from derand_torch.encoding.features import Feature, Levels, Ranks, Scalar
from derand_torch.encoding.frames import as_frame
from derand_torch.encoding.schema import Schema
from derand_torch.kernels.heads import LabelModel

_ROWS = 2_000
_CELLS = 2**20  # fewer rows are made of a wide table
_TINY = 1e-30  # in a sparse matrix, the libraries tell far smaller numbers from zero, and we do not
_ROWS_OF_A_COLUMN = 16  # in which it is missing or unseen


def check_conversion(model: OwnModel, X: Any, schema: Schema, kernel: LabelModel, tolerance: float) -> None:
    """Raises `Unconvertible` if any probability differs by more than the tolerance."""

    def compare(rows: Any, own: np.ndarray, which: str) -> None:
        x, _ = schema.feature_matrix(as_frame(rows, schema.inputs))
        difference = np.abs(kernel(torch.from_numpy(x)).numpy() - own).max()
        if not difference <= tolerance:
            raise Unconvertible(
                f"its conversion's probabilities differ from its own by {difference:.2g}, on {which}"
            )

    def compare_made_up(made_up: pd.DataFrame, which: str) -> bool:
        """False if the estimator has no answer to compare with."""
        rows = _in_form_of(X, made_up)
        try:
            with warnings.catch_warnings(action="ignore"):
                own = model.probabilities(rows)
        except (ValueError, TypeError):
            return False
        compare(rows, own, which)
        return True

    compare(X, model.probabilities(X), "the training rows")
    frame = as_frame(X)
    random = np.random.default_rng(0)
    count = int(np.clip(_CELLS // frame.shape[1], _ROWS_OF_A_COLUMN, _ROWS))
    sample = frame.iloc[random.integers(len(frame), size=count)].reset_index(drop=True)
    features = list(enumerate(schema.features[: frame.shape[1]]))  # any further ones are not read
    hard = {place: _hard_values(feature, sample.iloc[:, place]) for place, feature in features}
    compare_made_up(_with_values(sample, hard, 0.5, random), "numbers at its thresholds")
    for which, odd in (("missing values", _missing_values), ("unseen categories", _unseen_values)):
        values = {place: odd(feature, sample.iloc[:, place]) for place, feature in features}
        values = {place: own for place, own in values.items() if len(own)}
        if values and not compare_made_up(_with_values(sample, values, 0.2, random), which):
            for place, own in values.items():  # it may take them in some columns only
                few = sample[:_ROWS_OF_A_COLUMN]
                compare_made_up(_with_values(few, {place: own}, 1, random), which)


def _hard_values(feature: Feature, column: pd.Series) -> np.ndarray:
    """Those on either side of each edge, or across the range, in the column's own type."""
    dtype = column.dtype
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iuf" or not isinstance(feature, Ranks | Scalar):
        return np.zeros(0)
    if isinstance(feature, Scalar):
        return np.linspace(feature.low, feature.high, 50).astype(dtype)
    limits = np.finfo(np.float32) if dtype.kind == "f" else np.iinfo(dtype)
    edges = np.array([edge for edge in feature.edges if float(limits.min) < edge < float(limits.max) - 1])
    if dtype.kind == "f":
        edges = edges.astype(dtype)
        above = np.nextafter(edges, np.inf)
    else:  # a long integer is read as its nearest float64, so none between two of those is tried
        edges = np.floor(edges)
        above = np.ceil(np.nextafter(edges, np.inf))
    values = np.concatenate([edges, above]).astype(dtype)
    return np.where(np.abs(values) < _TINY, 0, values)


def _missing_values(feature: Feature, column: pd.Series) -> np.ndarray:
    if column.dtype == object and isinstance(feature, Levels):
        return np.array([np.nan, None], object)
    return np.array([np.nan] if column.dtype.kind in "fO" else [])


def _unseen_values(feature: Feature, column: pd.Series) -> np.ndarray:
    """A new name, and those that a looser reading would take for a known one or for a missing value."""
    if not isinstance(feature, Levels) or not feature.exact or feature.closed:
        return np.zeros(0)
    known = str(feature.levels[0])
    return np.array(list(dict.fromkeys(["never seen", "NA", known.swapcase(), f"{known} "])), object)


def _with_values(
    rows: pd.DataFrame, values: dict[int, np.ndarray], share: float, random: np.random.Generator
) -> pd.DataFrame:
    """The rows, with about that share of each column drawn from its `values`."""
    columns = {}
    for place, (name, column) in enumerate(rows.items()):
        if len(own := values.get(place, ())):
            if isinstance(column.dtype, pd.CategoricalDtype):
                new = pd.Index(own).dropna().difference(column.cat.categories)
                column = column.cat.add_categories(new) if len(new) else column
            drawn = pd.Series(random.choice(own, len(rows)), dtype=column.dtype)
            column = drawn.where(random.random(len(rows)) < share, column)
        columns[name] = column
    return pd.DataFrame(columns)


def _in_form_of(X: Any, rows: pd.DataFrame) -> Any:
    """A library may read the same numbers otherwise from a frame, an array and a sparse matrix."""
    if hasattr(X, "columns"):
        return rows.set_axis(X.columns, axis=1)
    return type(X)(rows.to_numpy()) if hasattr(X, "toarray") else rows.to_numpy()
