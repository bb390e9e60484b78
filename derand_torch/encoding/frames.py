"""Tables that come from Python. Their columns have types already, so none is guessed and none left out."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.encoding.features import MAX_LEVELS, Levels, Scalar
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.text import as_text

MAX_FEATURES = 20_000
_MOST_SPARSE_CELLS = 2**28
_TYPES = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date"), "date"),
    "boolean": "boolean",
}


def as_frame(rows: Any, names: list[str] | None = None) -> pd.DataFrame:
    """A DataFrame, array, sparse matrix or list of rows. Unnamed columns get `names`, or else 0, 1, ..."""
    if hasattr(rows, "to_pandas"):
        rows = rows.to_pandas()
    if isinstance(rows, pd.DataFrame) and (given := rows.columns.tolist()) != list(range(len(given))):
        is_text = all(type(name) is str for name in given)
        return rows.copy(deep=False) if is_text else rows.rename(columns=str)
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(_matrix(rows), copy=False)
    names = names or [str(place) for place in frame.columns]
    if len(names) != frame.shape[1]:
        raise DerandError(
            f"The model takes {len(names)} columns, but these rows have {frame.shape[1]}. "
            f"Pass a DataFrame that names them, or those of training in this order: {names}."
        )
    return frame.set_axis(names, axis=1)


def type_of(column: pd.Series) -> str:
    """A number, boolean, date or category."""
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if inferred in ("timedelta64", "timedelta", "complex"):
        raise DerandError(f"Column {column.name!r} holds {inferred} values. Convert them to real numbers.")
    return _TYPES.get(inferred, "category")


def require_few_categories(frame: pd.DataFrame) -> None:
    """Before any memory is taken: each category becomes a feature of every row."""
    widths = {
        name: len(common_values(column))
        for name, column in frame.items()
        if column.dtype.kind not in "biufmM"
    }
    if sum(widths.values()) > MAX_FEATURES:
        widest = sorted(widths, key=widths.__getitem__, reverse=True)[:3]
        raise DerandError(
            f"The categories encode to {sum(widths.values()):,} features, and the limit is {MAX_FEATURES:,}. "
            f"Merge rare ones, or drop columns such as {', '.join(map(repr, widest))}."
        )


def typed_feature(column: pd.Series) -> Scalar | Levels:
    if (type := type_of(column)) != "category":
        return Scalar.fit(column, type)
    levels = list(dict.fromkeys(map(as_text, common_values(column))))
    if not levels and column.notna().any():
        message = f"No value of column {column.name!r} occurs twice, so it tells nothing. Drop or convert it."
        warnings.warn(message, DerandWarning, stacklevel=2)
    return Levels(str(column.name), levels)


def common_values(column: pd.Series) -> list[Any]:
    """The commonest of those that occur more than once. Ties go by text, and not by which came first."""
    counts = column.value_counts(sort=False)
    counts = counts[counts > 1].sort_index(key=lambda values: values.astype(str))
    return counts.sort_values(ascending=False, kind="stable").index[:MAX_LEVELS].tolist()


def _matrix(rows: Any) -> np.ndarray:
    if hasattr(rows, "toarray"):
        if rows.shape[0] * rows.shape[1] > _MOST_SPARSE_CELLS:
            raise DerandError(
                f"A sparse matrix is made dense, and {rows.shape[0]:,} × {rows.shape[1]:,} cells are over "
                f"the limit of {_MOST_SPARSE_CELLS:,}. Pass the columns before they are one-hot encoded."
            )
        rows = rows.toarray()
    matrix = np.asarray(rows, object if isinstance(rows, list | tuple) else None)
    if matrix.ndim != 2:
        raise DerandError(f"Expected a table `[rows, columns]`, but got shape {list(matrix.shape)}.")
    return matrix
