"""Dates in their common spellings, as days since 1970."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError
from derand_torch.tables.options import option, spelling_of
from derand_torch.tables.text import MISSING, PLACEHOLDERS, cell, distinct, is_temporal, matches, to_arrow
from derand_torch.tables.values import Parsed, Span, per_row

SPREADSHEET_1970 = 25_569  # spreadsheets count days from the end of 1899
USUAL_SPAN = (-10_958.0, 25_566.0)  # 1940 to 2039, for two-digit years
_TIME = r"(?:,?[ T]+\d{1,2}:\d{2}.*)?"
_YEAR = r"(?:19|20)\d{2}"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|{_YEAR}\d{{4}}"
_YEAR_LAST = rf"(?P<a>\d{{1,2}})(?P<mark>[-/.]) ?(?P<b>\d{{1,2}})[-/.] ?(?P<rest>(?:\d{{4}}|\d{{2}}){_TIME})"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_WORDED_DAY = rf"(?:[A-Za-z]+,? )?(?:{_DAY}[- /]?{_MONTH},?[- /]?|{_MONTH}[- /]{_DAY}(?:,|,?[- /]))"
_WHOLE_MONTH = rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/]{_YEAR}|{_MONTH},?[- /]{_YEAR}"
_SHORT_YEAR = rf"(\d{{1,2}}[-/.] ?\d{{1,2}}[-/.] ?|{_WORDED_DAY})(\d{{2}}{_TIME})"


def date_order(column: pd.Series) -> bool | None:
    """Whether the day comes first, if the user said so or the column shows it."""
    if (stated := spelling_of(column).stated.day_first) is not None:
        return stated
    shown = _orders(column, distinct(column)[1]) if pd.api.types.is_string_dtype(column.dtype) else set()
    return shown.pop() if len(shown) == 1 else None


def has_short_years(column: pd.Series) -> bool:
    return bool(matches(distinct(column)[1], _SHORT_YEAR).any())


def has_dots(column: pd.Series) -> bool:
    return bool(_year_last(distinct(column)[1])[3].any())


def parse_dates(column: pd.Series, strict: bool = True) -> Parsed:
    """`01/02/2024` is settled by the user's word or the column's other cells.

    Unless `strict`, an order in doubt is no error.
    """
    order = date_order(column)
    return _dates(column, order, order is not None, None, strict)


def dates_as_trained(column: pd.Series, span: Span, day_first: bool | None, dotted: bool = False) -> Parsed:
    """`01/02/2024` is settled by the user's word or the order of training, which was perhaps `dotted`.

    A two-digit year lies in the century nearest to the `span`, and 45316 is a spreadsheet's date.
    """
    if (stated := spelling_of(column).stated.day_first) is not None:
        return _dates(column, stated, True, span, strict=True)
    return _dates(column, day_first, dotted, span, strict=True)


def _dates(column: pd.Series, order: bool | None, for_dots: bool, span: Span | None, strict: bool) -> Parsed:
    """Dates with dots have the day first, unless the `order` is `for_dots` too."""
    if is_temporal(array := to_arrow(column)):
        return _days(pd.to_datetime(array.to_pandas(), utc=True)), np.zeros(len(column), bool)
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    where, first, second, dotted = _year_last(texts)
    twofold = (first <= 12) & (second <= 12) & (first != second)
    by_dots = dotted & (not for_dots)
    day_first = np.where(twofold, by_dots | bool(order), first > 12)
    if strict and twofold.any() and spelling_of(column).stated.day_first is None:
        in_doubt = ~by_dots & (order is None)
        for shown in _orders(column, texts):
            in_doubt |= day_first != shown
        if (in_doubt := in_doubt & twofold).any():
            raise DerandError(
                f"{cell(column, np.isin(codes, np.flatnonzero(where)[in_doubt]))}, where the day or the "
                f"month could come first. Set {option('day_first')} to true or false."
            )

    spelled = texts.to_numpy(zero_copy_only=False)
    month_first = [
        pc.replace_substring_regex(texts.filter(where), f"^{_YEAR_LAST}$", layout).to_pylist()
        for layout in (r"\3/\1/\4", r"\1/\3/\4")
    ]
    spelled[where] = np.where(day_first, *month_first)
    days = _month_first_days(pa.array(spelled, pa.string()), sum(span or USUAL_SPAN) / 2)
    if span:
        serial = matches(texts, r"\d{5}(?:\.\d+)?")
        days[serial] = spelled[serial].astype(float) - SPREADSHEET_1970
    return per_row(days, codes)


def _month_first_days(texts: pa.Array, centre: float) -> np.ndarray:
    days = _parse(texts)
    short = matches(texts, _SHORT_YEAR)
    early, late = (
        _parse(pc.replace_substring_regex(texts.filter(short), f"^{_SHORT_YEAR}$", rf"\1{century}\2"))
        for century in (19, 20)
    )
    days[short] = np.where(np.abs(early - centre) <= np.abs(late - centre), early, late)
    return days


def _parse(texts: pa.Array) -> np.ndarray:
    spelled = texts.to_numpy(zero_copy_only=False)
    days = np.full(len(texts), np.nan)
    others = rf"{_YEAR_FIRST}|{_WHOLE_MONTH}|(?:\d+/\d+/|{_WORDED_DAY})\d{{4}}{_TIME}"
    # Apart from those with a time zone, which some versions of pandas carry over to the next date.
    without_zone = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}(?:[ T][\d:.]+)?|" + rf"{_YEAR}\d{{4}}"
    for layout, pattern in (("ISO8601", without_zone), ("ISO8601", _YEAR_FIRST), ("mixed", others)):
        pending = matches(texts, pattern) & np.isnan(days)
        if not pending.any():
            continue
        with warnings.catch_warnings(action="ignore"):  # what pandas cannot read is reported by the caller
            days[pending] = _days(pd.to_datetime(spelled[pending], format=layout, errors="coerce", utc=True))
    return days


def _orders(column: pd.Series, texts: pa.Array) -> set[bool]:
    """The values of `day_first` that some of the column's texts cannot be read without."""
    _, first, second, _ = _year_last(spelling_of(column).evidence(column.name, texts))
    alone = {True: (first > 12) & (second <= 12), False: (second > 12) & (first <= 12)}
    return {day_first for day_first, where in alone.items() if where.any()}


def _year_last(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Which texts are like `01/02/2024`; and of those, both leading numbers and whether dots part them."""
    where = matches(texts, _YEAR_LAST)
    parts = pc.extract_regex(texts.filter(where), f"^{_YEAR_LAST}$")
    first, second = (parts.field(name).cast(pa.int64()).to_numpy() for name in "ab")
    return where, first, second, matches(parts.field("mark"), r"\.")


def _days(moments: pd.Series | pd.DatetimeIndex) -> np.ndarray:
    naive = pd.DatetimeIndex(moments).tz_localize(None).to_numpy().astype("datetime64[ms]")
    return (naive - np.datetime64(0, "ms")) / np.timedelta64(1, "D")
