"""Raw columns as numbers, booleans and levels. No other column has a say in how one is read."""

import hashlib
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.numerals import (
    COMMA_CURRENCY,
    decimal_marks,
    marks_by_padding,
    plain_number,
    plainly,
    readings,
)
from derand_torch.tables.options import option, setting
from derand_torch.tables.spelling import spelling_of
from derand_torch.tables.text import (
    MISSING,
    PLACEHOLDERS,
    cell,
    distinct,
    flags,
    fold,
    is_temporal,
    matches,
    tidy,
    to_arrow,
)

TRUTH_WORDS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
TRUTH = TRUTH_WORDS | {"t": 1, "y": 1, "f": 0, "n": 0}  # a letter alone may mean something else: `F`
_PERCENT_RATIO = 10  # halfway, in orders of magnitude, between the two readings of a percentage

Parsed = tuple[np.ndarray, np.ndarray]  # float64 values, NaN where missing; and which cells were unreadable


def to_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 with NaN for missing values, or None if it is not numeric.

    >>> to_numbers(pd.Series(["1 234,5", "?", "12%"])).tolist()
    [1234.5, nan, 0.12]
    """
    values, unreadable = parse_numbers(column)
    return None if unreadable.any() else values


def parse_numbers(column: pd.Series, span: tuple[float, float] | None = None, strict: bool = True) -> Parsed:
    """`1,234` is settled by the user's word, the column, the `span` seen in training, or the kind of file.

    Unless `strict`, a mark that is still in doubt is no error.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64), np.zeros(len(column), bool)
    array = to_arrow(column)
    if is_temporal(array):
        return np.full(len(array), np.nan), flags(array.is_valid())
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    if any(test(array.type) for test in numeric):
        values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, np.zeros(len(values), bool)
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    spelling = spelling_of(column)
    with suppress(pa.ArrowInvalid):  # the common case, and far faster
        values = texts.cast(pa.float64()).to_numpy()
        if not _may_be_thousands(column, texts, span):
            return per_row(values, codes)
    point, comma = readings(texts)
    values = np.where(np.isnan(point), comma, point)
    _check_percentages(column, texts, values, span)
    ambiguous = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    if not ambiguous.any():
        return per_row(values, codes)

    marks = _marks(column, texts)
    if len(marks) == 1:
        return per_row(np.where(ambiguous & ("," in marks), comma, values), codes)
    if span and not marks:
        low = span[0] - abs(span[0]) / 2
        high = span[1] + abs(span[1]) / 2
        point_fits, comma_fits = ((low <= reading) & (reading <= high) for reading in (point, comma))
        values = np.where(ambiguous & comma_fits & ~point_fits, comma, values)
        ambiguous &= point_fits == comma_fits
    if spelling.usual_marks and not marks:
        euros = matches(texts, f".*(?:{COMMA_CURRENCY}).*") & matches(texts, r".*\d\.\d.*")
        ambiguous &= euros | ~matches(texts, f".*[{spelling.usual_marks}].*")
    if strict and ambiguous.any():
        raise DerandError(
            f"{cell(column, np.append(ambiguous, False)[codes])}, where the mark could separate decimals "
            f"or thousands. Set {option('decimal')} to point or comma."
        )
    return per_row(values, codes)


def _check_percentages(
    column: pd.Series, texts: pa.Array, values: np.ndarray, span: tuple[float, float] | None
) -> None:
    """`12%` is 0.12, which is wrong if training, or the rest of the column, writes the same as `12`."""
    has_sign = matches(texts, ".*%") & np.isfinite(values)
    plain = values[~has_sign & np.isfinite(values)]
    if not has_sign.any() or not (span or len(plain)):
        return
    usual = max(map(abs, span)) if span else np.median(np.abs(plain))
    if usual > _PERCENT_RATIO * np.abs(values[has_sign]).max() and usual > 1:
        others = "Training had" if span else "Its cells without a sign have"
        message = (
            f"Column {column.name!r} has percent signs, so 12% is read as 0.12. {others} far larger numbers. "
            "If they are in the same unit, remove the signs."
        )
        warnings.warn(message, DerandWarning, stacklevel=3)


def _may_be_thousands(column: pd.Series, texts: pa.Array, span: tuple[float, float] | None) -> bool:
    """Whether a point in these texts, which Python reads as numbers, might not be a decimal point."""
    spelling = spelling_of(column)
    if not matches(texts, r"[+-]?[1-9]\d{0,2}\.\d{3}").any():
        return False
    if spelling.stated.decimal:
        return spelling.stated.decimal == ","
    if matches(texts, r".*\.(?:\d\d?|\d{4,})").any():
        return False
    return span is not None or "." not in spelling.usual_marks or _marks(column, texts) == {","}


def _marks(column: pd.Series, texts: pa.Array) -> set[str]:
    """The decimal mark that the user stated, or else those that the column shows."""
    spelling = spelling_of(column)
    if spelling.stated.decimal:
        return {spelling.stated.decimal}
    evidence = spelling.evidence(column.name, texts)
    return decimal_marks(evidence) or (set() if spelling.usual_marks else marks_by_padding(evidence))


def per_row(values: np.ndarray, codes: np.ndarray) -> Parsed:
    """Spread the readings of distinct values over the rows."""
    spread = np.append(values, np.nan)[codes]
    return spread, np.isnan(spread) & (codes >= 0)


def parse_booleans(column: pd.Series) -> Parsed:
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    truth = [TRUTH.get(fold(plainly(text)), np.nan) for text in texts.to_pylist()]
    return per_row(np.array(truth, float), codes)


def finite(column: pd.Series, parsed: Parsed, wanted: str) -> np.ndarray:
    """The parsed values, or an error about the first cell that is unreadable or infinite."""
    values, unreadable = parsed
    if unreadable.any():
        raise DerandError(
            f"{cell(column, unreadable)}, which is not a {wanted}. Correct it or leave it empty, or train "
            f"with {setting('missing', unreadable_words(column, unreadable))}."
        )
    if (infinite := np.abs(values) > 1e150).any():  # beyond this, a variance overflows
        raise DerandError(f"{cell(column, infinite)}, which is infinite. Correct it or leave it empty.")
    return values


def unreadable_words(column: pd.Series, unreadable: np.ndarray) -> list[str]:
    """The first few, for a message."""
    return [str(word).strip()[:60] for word in column[unreadable].unique()[:8]]


def without_words(column: pd.Series, words: Sequence[str]) -> pd.Series:
    """The column with these words made missing, in any letter case. `-999` stands for `-999.0` too."""
    codes, texts = distinct(column)
    cells, unwanted = (
        pc.replace_substring_regex(pc.utf8_lower(each), r"[.,]0+$", "")
        for each in (texts, pa.array([word.strip() for word in words], pa.string()))
    )
    found = np.append(flags(pc.is_in(cells, unwanted)), False)[codes]
    return column.mask(found) if found.any() else column


def to_levels(column: pd.Series) -> pd.Categorical:
    """The column as sorted text levels, each under its commonest spelling; missing values are NaN.

    Codes stay as typed. Only a column of nothing but ordinary numbers is respelled.

    >>> to_levels(pd.Series(["Male", " male", "Male", "?", "3.1", "3.10"])).tolist()
    ['Male', 'Male', 'Male', nan, '3.1', '3.10']
    >>> to_levels(pd.Series(["17.0", "17", "+1"])).tolist()
    ['17', '17', '1']
    """
    codes, texts = distinct(column)
    mark = _mark(column, texts)
    typed = texts.to_pylist()
    zeros_matter = matches(texts, r"0\d.*|.*[.,][1-9]0").any()
    is_numeric = not zeros_matter and all(plain_number(text) for text in typed)
    spellings = [plainly(text, mark) if is_numeric else tidy(text) for text in typed]
    folded = [fold(spelling) for spelling in spellings]
    names: dict[str, str] = {}
    for index in np.argsort(-np.bincount(codes + 1, minlength=len(texts) + 1)[1:], kind="stable"):
        names.setdefault(folded[index], spellings[index])
    position = {key: index for index, key in enumerate(sorted(names, key=_numbers_first))}
    recoded = np.array([*(position[key] for key in folded), -1])[codes]
    return pd.Categorical.from_codes(recoded, pd.Index([names[key] for key in position], dtype=object))


def look_up(column: pd.Series, codes: dict[str, int], missing: int = -1) -> np.ndarray:
    """Each row's entry in `codes`, whose keys are folded; -1 where there is none.

    A number that is not there as typed finds its other spelling, since spreadsheets drop zeros.
    """
    rows, texts = distinct(column)
    typed = texts.to_pylist()
    found = [codes.get(fold(text)) for text in typed]
    if None in found:
        mark = _mark(column, texts)
        by_number = regrouped(codes, plainly)
        found = [codes.get(fold(text), by_number.get(fold(plainly(text, mark)), -1)) for text in typed]
    return np.array([*found, missing])[rows]


def regrouped(codes: dict[str, int], key: Callable[[str], Hashable]) -> dict[Hashable, int]:
    """The codes by a looser key; -1 where that leaves a choice."""
    found: dict[Hashable, int] = {}
    for name, code in codes.items():
        loose = key(name)
        found[loose] = code if found.get(loose, code) == code else -1
    return found


def _mark(column: pd.Series, texts: pa.Array) -> str:
    """The decimal mark with which to respell a column's numbers."""
    in_doubt = pd.api.types.is_string_dtype(column.dtype) and matches(texts, r"[^.,]+[.,]\d{3}").any()
    return "," if in_doubt and _marks(column, texts) == {","} else "."


def to_keys(column: pd.Series) -> np.ndarray:
    """Ids as int64, equal however they were saved: a whole number is itself, any other id its hash."""
    if pd.api.types.is_signed_integer_dtype(column.dtype) and not column.hasnans:
        return column.to_numpy(np.int64, copy=True)
    codes, texts = distinct(column)
    if (codes < 0).any():
        raise DerandError(f"{cell(column, codes < 0)}, but every row needs a key. Fill it in.")
    mark = _mark(column, texts)
    return np.array([_key(fold(plainly(text, mark))) for text in texts.to_pylist()], np.int64)[codes]


def _key(text: str) -> int:
    if re.fullmatch(r"-?[0-9]{1,19}", text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _numbers_first(level: str) -> tuple[float, str]:
    return (float(level) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) else np.inf), level
