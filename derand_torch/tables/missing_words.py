"""The user's own words for a missing value, such as -999 or 9999-12-31."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.text import distinct, flags, to_arrow


def without_words(column: pd.Series, words: Sequence[str]) -> pd.Series:
    """The column with these words made missing, in any letter case. `-999` stands for `-999.0` too."""
    codes, texts = distinct(_without_zone(column))
    cells, unwanted = (
        pc.replace_substring_regex(pc.utf8_lower(each), r"[.,]0+$", "")
        for each in (texts, pa.array([word.strip() for word in words], pa.string()))
    )
    found = np.append(flags(pc.is_in(cells, unwanted)), False)[codes]
    return column.mask(found) if found.any() else column


def with_typed_forms(words: Sequence[str]) -> list[str]:
    """The words, and what a typed column holds in their place, so that a file's format changes no decision.

    >>> with_typed_forms(["-999", "-999.9", "31.12.9999"])[3:]
    ['-999.9000244140625', '9999-12-31', '9999-12-31 00:00:00']
    """
    return list(dict.fromkeys([*words, *(form for word in words for form in _typed_forms(word))]))


def _typed_forms(word: str) -> Iterator[str]:
    cell = pd.Series([word], name="dataset.missing")
    (number,) = pd.to_numeric(cell, errors="coerce").astype(float)
    if np.isfinite(number):
        if not number.is_integer() and (widened := float(np.float32(number))) != number:
            yield repr(widened)
        return
    with suppress(DerandError):  # its day or its month could come first
        (days,), _ = parse_dates(cell)
        if days.is_integer():
            date = np.datetime64(int(days), "D")
            yield from (f"{date}", f"{date} 00:00:00")


def _without_zone(column: pd.Series) -> pd.Series:
    """Times in UTC, as they are read."""
    if column.dtype.kind != "M":
        return column
    array = to_arrow(column)
    return (
        array.cast(pa.timestamp(array.type.unit)).to_pandas() if getattr(array.type, "tz", None) else column
    )
