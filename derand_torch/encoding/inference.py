"""Choosing an encoding for a column of the user's, from a file or from any DataFrame."""

import numpy as np
import pandas as pd

from derand_torch.encoding.column_checks import FEW, counts_rows, named_like_id
from derand_torch.encoding.features import MAX_LEVELS, Category, Feature, Scalar
from derand_torch.errors import DerandError, nearest
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.options import setting
from derand_torch.tables.text import MISSING, PLACEHOLDERS, cell, distinct, is_temporal, matches, to_arrow
from derand_torch.tables.values import parse_booleans, parse_numbers, unreadable_words

TYPES = ("category", "number", "date", "boolean")
EMPTY = "empty"
ID_LIKE = "an id or free text"


def infer_feature(
    column: pd.Series, train: np.ndarray | slice = slice(None), stated: str | None = None
) -> Feature | str:
    """The encoding fitted to a column's `train` rows, or the reason to leave the column out.

    Its type is `stated`, or else is judged by all its rows, so that it does not depend on the split.
    """
    if stated not in (None, *TYPES):
        raise DerandError(f"dataset.types gives {column.name!r} no known type. {nearest(stated, TYPES)}")
    type = stated or _guess_type(column)
    if type not in TYPES:
        return type
    if type != "category":
        return Scalar.fit(column.iloc[train], type)
    category = Category.fit(column.iloc[train], min_count=2)
    return category if category.levels else Category.fit(column.iloc[train])


def _guess_type(column: pd.Series) -> str:
    """One of `TYPES`, or the reason why it has none."""
    if is_temporal(to_arrow(column)) and column.notna().any():
        return "date"
    numbers, unreadable = parse_numbers(column, strict=False)
    if not unreadable.any():
        return _type_of_numbers(column, numbers[~np.isnan(numbers)])
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    if len(texts) <= FEW:
        truth, not_boolean = parse_booleans(column)
        if not not_boolean.any() and {0, 1} <= set(truth):
            return "boolean"
        if matches(texts, r"\d\.\d+\.\d\d?").all():  # versions, which a few dates could pass for
            return _type_of_words(column, codes)
    dates, not_dates = parse_dates(column, strict=False)
    if not not_dates.any():
        return "date"
    for kind, values, bad in (("number", numbers, unreadable), ("date", dates, not_dates)):
        if bad.sum() <= 0.2 * (codes >= 0).sum() and len(pd.unique(values)) > FEW:
            raise DerandError(
                f"{cell(column, bad)}, among {kind}s. If that means missing, set "
                f"{setting('missing', unreadable_words(column, bad))}. If the column holds codes, set "
                f"{setting('types', {str(column.name): 'category'})}. Keep what either lists already."
            )
    return _type_of_words(column, codes)


def _type_of_numbers(column: pd.Series, numbers: np.ndarray) -> str:
    if not len(numbers):
        return EMPTY
    if named_like_id(column.name) and counts_rows(numbers, spread=np.inf):
        return ID_LIKE
    if pd.api.types.is_string_dtype(column.dtype) and (numbers == numbers.round()).all():
        codes, texts = distinct(column, MISSING + PLACEHOLDERS)
        if matches(texts, r"0\d+").any():  # a code, since no amount is written so
            return _type_of_words(column, codes) if len(texts) <= MAX_LEVELS else ID_LIKE
    return "boolean" if np.isin(numbers, (0, 1)).all() else "number"


def _type_of_words(column: pd.Series, codes: np.ndarray) -> str:
    counts = np.bincount(codes[codes >= 0])
    rows_a_level = 10 if named_like_id(column.name) else 2
    return ID_LIKE if counts.max() < 2 or len(counts) > max(FEW, counts.sum() / rows_a_level) else "category"
