"""Guessing the type of a user's column, and warning where it may be misread or should be no feature."""

import re

import numpy as np
import pandas as pd

from derand_torch.encoding.features import MAX_LEVELS, Category, Feature, Scalar
from derand_torch.errors import DerandError, nearest
from derand_torch.tables.dates import has_short_years, parse_dates
from derand_torch.tables.options import setting
from derand_torch.tables.text import (
    MISSING,
    PLACEHOLDERS,
    cell,
    distinct,
    fold_name,
    is_temporal,
    matches,
    to_arrow,
)
from derand_torch.tables.values import parse_booleans, parse_numbers, unreadable_words

TYPES = ("category", "number", "date", "boolean")
EMPTY = "empty"
ID_LIKE = "an id or free text"
FEW = 20  # a column with no more distinct values than this can always be a category
MANY = 100  # levels, above which a category with few rows for each is suspect
LEAK_ROWS = 20_000
LEAK_SHARE = 0.8  # of the target's variance
_ID = r"\b(id|uid|key)$|^(id|unnamed)\b|^(index|row)$"
_PERHAPS_ID = rf"{_ID}|\b(nbr|no|nr|num|number|code)$"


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
    if _named_like_id(column.name) and _counts_rows(numbers, spread=np.inf):
        return ID_LIKE
    if pd.api.types.is_string_dtype(column.dtype) and (numbers == numbers.round()).all():
        codes, texts = distinct(column, MISSING + PLACEHOLDERS)
        if matches(texts, r"0\d+").any():  # a code, since no amount is written so
            return _type_of_words(column, codes) if len(texts) <= MAX_LEVELS else ID_LIKE
    return "boolean" if np.isin(numbers, (0, 1)).all() else "number"


def _type_of_words(column: pd.Series, codes: np.ndarray) -> str:
    counts = np.bincount(codes[codes >= 0])
    rows_a_level = 10 if _named_like_id(column.name) else 2
    return ID_LIKE if counts.max() < 2 or len(counts) > max(FEW, counts.sum() / rows_a_level) else "category"


def _named_like_id(name: object, pattern: str = _ID) -> bool:
    return bool(re.search(pattern, fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))))


def _counts_rows(numbers: np.ndarray, spread: float) -> bool:
    """Whether these are whole numbers that never repeat, within a range of `spread` times their count."""
    head = numbers[:LEAK_ROWS]
    return bool(
        len(head) > FEW
        and (head == head.round()).all()
        and len(pd.unique(head)) == len(head)
        and np.ptp(numbers) <= spread * len(numbers)
    )


def _looks_like_accounts(name: str, numbers: np.ndarray) -> bool:
    """Whether these whole numbers are named as ids are, or are long and unlike amounts.

    Long amounts vary in length, and repeat only where they are round.
    """
    head = numbers[~np.isnan(numbers)][:LEAK_ROWS]
    values = pd.unique(head)
    if len(values) <= FEW or (values != values.round()).any():
        return False
    one_length = len(f"{values.max():.0f}") == len(f"{values.min():.0f}")
    repeats = len(values) < 0.95 * len(head)
    long = np.median(values) >= 1e6 and np.mean(values % 10 == 0) < 0.5
    return _named_like_id(name, _PERHAPS_ID) or bool(long and (one_length or repeats))


def misreading(feature: Feature, column: pd.Series) -> str | None:
    """A warning about a guess at the whole `column` that the user should check."""
    if isinstance(feature, Scalar) and feature.type == "date" and has_short_years(column):
        return (
            f"Column {feature.column!r} has two-digit years, and is read as a {feature.describe()}. "
            "If the century is wrong, write the years in full."
        )
    if isinstance(feature, Category):
        numbers, unreadable = parse_numbers(column, strict=False)
        if 0 < unreadable.sum() < 0.2 * np.isfinite(numbers).sum():
            return (
                f"{cell(column, unreadable)}, among numbers, so the column is read as categories. "
                f"If that means missing, set {setting('missing', unreadable_words(column, unreadable))}."
            )
    return None


def suspicion(feature: Feature, column: pd.Series, y: np.ndarray) -> str | None:
    """A warning about a feature that may be an id, or gives the target `y` away."""
    advice = "If so, list it in dataset.drop."
    name = feature.column
    if feature.type == "number":
        numbers = parse_numbers(column)[0]
        if _counts_rows(numbers, spread=4):
            return f"Column {name!r} numbers the rows and may be an id. {advice}"
        if _looks_like_accounts(name, numbers):
            return f"Column {name!r} holds many whole numbers, and may be an id. {advice}"
    if isinstance(feature, Category) and (levels := len(feature.levels)) > max(MANY, len(column) / 20):
        return f"Column {name!r} puts {levels} values in the model, and may be an id. {advice}"
    every = slice(None, None, -(-len(y) // LEAK_ROWS))
    block = feature.encode(column.iloc[every])[0]
    y = y[every]
    if isinstance(feature, Scalar):
        values = block[:, 0]
        edges = np.quantile(values, np.linspace(0, 1, min(100, len(y) // 4) + 2))
        bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    else:
        bins = np.where(block.any(1), block.argmax(1) + 1, 0)
    if (share := _explained(bins, y)) > LEAK_SHARE:
        return f"Column {feature.column!r} alone explains {share:.0%} of the target and may leak it. {advice}"
    return None


def _explained(bins: np.ndarray, y: np.ndarray) -> float:
    """The share of the target's variance that the bins explain, adjusted for their number."""
    sizes = np.bincount(bins)
    outcomes = [y.astype(float)] if y.dtype.kind == "f" else [(y == label) * 1.0 for label in np.unique(y)]
    total = sum(outcome.var() for outcome in outcomes)
    spare_rows = len(y) - np.count_nonzero(sizes)
    if not total or spare_rows < 10:
        return 0.0
    within = sum(((o - (np.bincount(bins, o) / sizes.clip(min=1))[bins]) ** 2).sum() for o in outcomes)
    return 1 - within / spare_rows / total
