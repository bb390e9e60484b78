"""Noticing columns that should not be features, or that may have been read wrongly."""

import re

import numpy as np
import pandas as pd

from derand_torch.encoding.features import Category, Feature, Scalar
from derand_torch.tables.dates import has_short_years
from derand_torch.tables.options import setting
from derand_torch.tables.text import cell, fold_name
from derand_torch.tables.values import parse_numbers, unreadable_words

FEW = 20  # a column with no more distinct values than this can always be a category
MANY = 100  # levels, above which a category with few rows for each is suspect
LEAK_ROWS = 20_000
LEAK_SHARE = 0.8  # of the target's variance
_ID = r"\b(id|uid|key)$|^(id|unnamed)\b|^(index|row)$"
_PERHAPS_ID = rf"{_ID}|\b(nbr|no|nr|num|number|code)$"


def named_like_id(name: object, pattern: str = _ID) -> bool:
    return bool(re.search(pattern, fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))))


def counts_rows(numbers: np.ndarray, spread: float) -> bool:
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
    return named_like_id(name, _PERHAPS_ID) or bool(long and (one_length or repeats))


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
        if counts_rows(numbers, spread=4):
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
