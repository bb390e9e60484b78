"""Raw columns as numbers, booleans and levels.

The reader notes a file's decimal mark in `DataFrame.attrs`, so that every chunk is read alike.
"""

import hashlib
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError
from derand_torch.tables.options import option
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
_GAPS = " '’\u00a0\u202f\u2009"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}})+"
    rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, other in _OTHER_MARK.items()
}
_INFINITY = r"[+-]?(?i:inf|infinity)"

Parsed = tuple[np.ndarray, np.ndarray]  # float64 values, NaN where missing; and which cells were unreadable


def to_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 with NaN for missing values, or None if it is not numeric.

    >>> to_numbers(pd.Series(["1 234,5", "?", "12%"])).tolist()
    [1234.5, nan, 0.12]
    """
    values, unreadable = parse_numbers(column)
    return None if unreadable.any() else values


def parse_numbers(column: pd.Series, span: tuple[float, float] | None = None) -> Parsed:
    """`span`, the range seen in training, settles `1,234` where the file does not."""
    array = to_arrow(column)
    if is_temporal(array):
        return np.full(len(array), np.nan), flags(array.is_valid())
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    if any(test(array.type) for test in numeric):
        values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, np.zeros(len(values), bool)
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    if column.attrs.get("decimal", ".") == ".":
        with suppress(pa.ArrowInvalid):
            return per_row(texts.cast(pa.float64()).to_numpy(), codes)
    point, comma = _readings(texts)
    values = np.where(np.isnan(point), comma, point)
    ambiguous = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    if not ambiguous.any():
        return per_row(values, codes)

    mark = column.attrs.get("decimal")
    own = _marks(point, comma)
    if mark is None and len(own) == 1:
        (mark,) = own
    elif "decimal" not in column.attrs and not matches(texts, ".*,.*").any():
        mark = "."  # text in a DataFrame is written as Python writes it
    if mark and (own <= {mark} or column.attrs.get("decimal_stated")):
        return per_row(np.where(ambiguous, point if mark == "." else comma, values), codes)
    if span and not own:
        low = span[0] - abs(span[0]) / 2
        high = span[1] + abs(span[1]) / 2
        point_fits, comma_fits = ((low <= reading) & (reading <= high) for reading in (point, comma))
        values = np.where(ambiguous & comma_fits, comma, values)
        ambiguous &= point_fits == comma_fits
    if ambiguous.any():
        raise DerandError(
            f"{cell(column, np.append(ambiguous, False)[codes])}, where the mark could separate decimals "
            f"or thousands. Set {option('decimal')} to point or comma."
        )
    return per_row(values, codes)


def per_row(values: np.ndarray, codes: np.ndarray) -> Parsed:
    """Spread the readings of distinct values over the rows."""
    spread = np.append(values, np.nan)[codes]
    return spread, np.isnan(spread) & (codes >= 0)


def decimal_marks(texts: pa.Array) -> set[str]:
    """The decimal marks that some of the texts cannot be read without."""
    return _marks(*_readings(texts.filter(matches(texts, r"[^A-Za-z]*[.,].*"))))


def _marks(point: np.ndarray, comma: np.ndarray) -> set[str]:
    alone = {".": np.isnan(comma) & ~np.isnan(point), ",": np.isnan(point) & ~np.isnan(comma)}
    return {mark for mark, where in alone.items() if where.any()}


def _readings(texts: pa.Array) -> list[np.ndarray]:
    """Each text's value with a decimal point, and with a decimal comma; NaN where it has none."""
    texts = pc.utf8_normalize(texts, "NFKC")  # full-width digits, and spaces that do not break
    divisor = np.where(matches(texts, ".*%"), 100.0, 1.0)
    for pattern, replacement in (
        (rf"[{_GAPS}]*(?:[$€£¥₹]|USD|EUR|GBP|CHF|JPY)[{_GAPS}]*|[{_GAPS}]*%$|^'", ""),
        ("[−–]", "-"),
        (r"^\((.+)\)$", r"-\1"),  # as accountants write a negative number
        (r"^(.+)-$", r"-\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    readings = []
    for mark, other in _OTHER_MARK.items():
        valid = matches(texts, f"{_NUMBER[mark]}|{_INFINITY}")
        plain = pc.replace_substring_regex(texts.filter(valid), f"[{other}{_GAPS}]", "")
        values = np.full(len(texts), np.nan)
        values[valid] = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy()
        readings.append(values / divisor)
    return readings


def parse_booleans(column: pd.Series) -> Parsed:
    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    truth = [TRUTH.get(fold(_level(text, ".")), np.nan) for text in texts.to_pylist()]
    return per_row(np.array(truth, float), codes)


def finite(column: pd.Series, parsed: Parsed, wanted: str) -> np.ndarray:
    """The parsed values, or an error about the first cell that is unreadable or infinite."""
    values, unreadable = parsed
    if unreadable.any():
        raise DerandError(
            f"{cell(column, unreadable)}, which is not a {wanted}. Correct it or leave it empty."
        )
    if (infinite := np.abs(values) > 1e150).any():  # beyond this, a variance overflows
        raise DerandError(f"{cell(column, infinite)}, which is infinite. Correct it or leave it empty.")
    return values


def to_levels(column: pd.Series) -> pd.Categorical:
    """The column as sorted text levels, each under its commonest spelling; missing values are NaN.

    >>> to_levels(pd.Series(["Male", " male", "Male", "?", 17.0, "17"])).tolist()
    ['Male', 'Male', 'Male', nan, '17', '17']
    """
    codes, texts = distinct(column)
    mark = column.attrs.get("decimal") or "."
    if not pd.api.types.is_string_dtype(column.dtype):
        mark = "."
    spellings = [_level(text, mark) for text in texts.to_pylist()]
    folded = [fold(spelling) for spelling in spellings]
    names: dict[str, str] = {}
    for index in np.argsort(-np.bincount(codes + 1, minlength=len(texts) + 1)[1:], kind="stable"):
        names.setdefault(folded[index], spellings[index])
    position = {key: index for index, key in enumerate(sorted(names, key=_numbers_first))}
    recoded = np.array([*(position[key] for key in folded), -1])[codes]
    return pd.Categorical.from_codes(recoded, pd.Index([names[key] for key in position], dtype=object))


def look_up(levels: pd.Categorical, codes: dict[str, int], missing: int = -1) -> np.ndarray:
    """Each row's entry in `codes`, whose keys are folded; -1 where there is none."""
    return np.array([*(codes.get(fold(name), -1) for name in levels.categories), missing])[levels.codes]


def to_keys(column: pd.Series) -> np.ndarray:
    """Ids as int64, equal however they were saved: a whole number is itself, any other id its hash."""
    if pd.api.types.is_signed_integer_dtype(column.dtype) and not column.hasnans:
        return column.to_numpy(np.int64, copy=True)
    codes, texts = distinct(column)
    if (codes < 0).any():
        raise DerandError(f"{cell(column, codes < 0)}, but every row needs a key. Fill it in.")
    mark = column.attrs.get("decimal") or "."
    return np.array([_key(fold(_level(text, mark))) for text in texts.to_pylist()], np.int64)[codes]


def _key(text: str) -> int:
    if re.fullmatch(r"-?[0-9]{1,19}", text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _level(text: str, mark: str) -> str:
    """One spelling for each number, since a file may hold 17 as `17.0` or `17,0`."""
    for decimal in (mark, _OTHER_MARK[mark]):
        if len(text) < 40 and re.fullmatch(_NUMBER[decimal], text):
            plain = re.sub(f"[{_OTHER_MARK[decimal]}{_GAPS}]", "", text).replace(decimal, ".")
            if whole := re.fullmatch(r"([+-]?[0-9]+)(\.0*)?", plain):
                return str(int(whole[1]))
            if re.fullmatch(r"[^eE]*|.*[eE][+-].*", plain):  # `12E45` is a code, not a number
                number = float(plain)
                return str(int(number)) if number.is_integer() else repr(number)
    return tidy(text)


def _numbers_first(level: str) -> tuple[float, str]:
    return (float(level) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) else np.inf), level
