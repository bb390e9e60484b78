"""Choosing an encoding for a column of the user's, and noticing columns that should not be features."""

import re

import numpy as np
import pandas as pd

from derand_torch.encoding.features import Category, Feature, Scalar
from derand_torch.errors import DerandError
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.text import MISSING, PLACEHOLDERS, cell, distinct, fold_name, is_temporal, to_arrow
from derand_torch.tables.values import parse_booleans, parse_numbers

FEW = 20  # a column with no more distinct values than this can always be a category
MANY = 100  # levels, above which a category with few rows for each is suspect
LEAK_ROWS = 20_000
LEAK_SHARE = 0.8  # of the target's variance
EMPTY = "empty in the training rows"
ID_LIKE = "an id or free text"


def infer_feature(column: pd.Series) -> Feature | str:
    """The encoding fitted to a column's training rows, or the reason to leave the column out."""
    if is_temporal(to_arrow(column)) and column.notna().any():
        return Scalar.fit(column, "date")
    numbers, unreadable = parse_numbers(column)
    if not unreadable.any():
        present = numbers[~np.isnan(numbers)]
        if not len(present):
            return EMPTY
        if _named_like_id(str(column.name)) and _counts_rows(present, spread=np.inf):
            return ID_LIKE
        return Scalar.fit(column, "boolean" if np.isin(present, (0, 1)).all() else "number")

    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    filled = int((codes >= 0).sum())
    if len(texts) <= FEW and not (truth := parse_booleans(column))[1].any() and {0, 1} <= set(truth[0]):
        return Scalar.fit(column, "boolean")
    # The order is a guess here, since only a column of dates is worth a question about it.
    guessed = column.copy(deep=False)
    guessed.attrs = {"day_first": True, "day_first_stated": True}
    dates, not_dates = parse_dates(guessed)
    if not not_dates.any():
        return Scalar.fit(column, "date")
    for kind, values, bad in (("number", numbers, unreadable), ("date", dates, not_dates)):
        if bad.sum() <= 0.2 * filled and len(pd.unique(values)) > FEW:
            raise DerandError(
                f"{cell(column, bad)}, among {kind}s. Correct it, or list the column in dataset.drop."
            )
    rows_a_level = 10 if _named_like_id(str(column.name)) else 2
    if len(texts) > max(FEW, filled / rows_a_level):
        return ID_LIKE
    category = Category.fit(column, min_count=2)
    return category if category.levels else ID_LIKE


def _named_like_id(name: str) -> bool:
    words = fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(re.search(r"\b(id|uid|key)$|^(id|unnamed)\b|^(index|row)$", words))


def _counts_rows(numbers: np.ndarray, spread: float) -> bool:
    """Whether these are whole numbers that never repeat, within a range of `spread` times their count."""
    head = numbers[:LEAK_ROWS]
    return bool(
        len(head) > FEW
        and (head == head.round()).all()
        and len(pd.unique(head)) == len(head)
        and np.ptp(numbers) <= spread * len(numbers)
    )


def _looks_like_accounts(numbers: np.ndarray) -> bool:
    """Whether they never repeat, and all have one length of seven or more digits, as amounts rarely do."""
    return (
        _counts_rows(numbers, spread=np.inf)
        and len(f"{numbers.max():.0f}") == len(f"{numbers.min():.0f}") >= 7
    )


def suspicion(feature: Feature, column: pd.Series, y: np.ndarray) -> str | None:
    """A warning about a feature that is nearly numeric, counts the rows, or gives the target `y` away."""
    advice = "If so, list it in dataset.drop."
    if feature.type == "number":
        numbers = parse_numbers(column)[0]
        name = feature.column
        if _counts_rows(numbers, spread=4):
            return f"Column {name!r} numbers the rows and may be an id. {advice}"
        if _looks_like_accounts(numbers):
            return f"Column {name!r} holds long whole numbers that differ, and may be an id. {advice}"
    if isinstance(feature, Category):
        if (levels := len(feature.levels)) > max(MANY, len(column) / 20):
            return f"Column {feature.column!r} puts {levels} values in the model, and may be an id. {advice}"
        numbers, unreadable = parse_numbers(column)
        if 0 < unreadable.sum() < 0.2 * np.isfinite(numbers).sum():
            return f"{cell(column, unreadable)}, among numbers, so the column is read as categories."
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
