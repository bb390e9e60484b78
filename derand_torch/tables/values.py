"""Raw columns as numbers, booleans, levels and keys.

Training judges a column by all its cells. A trained model reads each cell by itself, so the other cells can
get a file refused, but never change what a cell means.
"""

import hashlib
import re
import warnings
from collections.abc import Callable, Hashable
from numbers import Real
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.numerals import (
    COMMA_CURRENCY,
    PLAIN_TWOFOLD,
    decimal_marks,
    marks_by_padding,
    plain_number,
    plainly,
    readings,
)
from derand_torch.tables.options import option, setting, spelling_of
from derand_torch.tables.text import (
    MISSING,
    PLACEHOLDERS,
    cell,
    distinct,
    flags,
    fold,
    is_mixed,
    is_temporal,
    matches,
    tidy,
    to_arrow,
)

TRUTH_WORDS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
TRUTH = TRUTH_WORDS | {"t": 1, "y": 1, "f": 0, "n": 0}  # a letter alone may mean something else: `F`
_PERCENT_RATIO = 10  # halfway, in orders of magnitude, between the two readings of a percentage
_THOUSANDS_RATIO = 32  # and between those of `1.250`

Key = TypeVar("Key", bound=Hashable)
Span = tuple[float, float]  # the least and the greatest value of training
Parsed = tuple[np.ndarray, np.ndarray]  # float64 values, NaN where missing; and which cells were unreadable


def to_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 with NaN for missing values, or None if it is not numeric.

    >>> to_numbers(pd.Series(["1 234,5", "?", "12%"])).tolist()
    [1234.5, nan, 0.12]
    """
    values, unreadable = parse_numbers(column)
    return None if unreadable.any() else values


def parse_numbers(column: pd.Series, span: Span | None = None, strict: bool = True) -> Parsed:
    """`1,234` is settled by the user's word, the column's other cells, the `span`, or the kind of file.

    Unless `strict`, a mark that is still in doubt is no error.
    """

    def marks(texts: pa.Array, point: np.ndarray, comma: np.ndarray) -> np.ndarray:
        if shown := _shown_marks(column):
            return np.full(len(texts), shown.pop() if len(shown) == 1 else "")
        if span:
            return _marks_as_trained(column, texts, point, comma, span, None)
        is_plain_file = spelling_of(column).separator in (",", None)
        return np.where(is_plain_file & _is_usual(column, texts), ".", "")

    return _numbers(column, marks, span, strict)


def numbers_as_trained(column: pd.Series, span: Span | None = None, mark: str | None = None) -> Parsed:
    """`1,234` is settled by the user's word, training's decimal `mark` and `span`, or the kind of file."""

    def marks(texts: pa.Array, point: np.ndarray, comma: np.ndarray) -> np.ndarray:
        if stated := spelling_of(column).stated.decimal:
            return np.full(len(texts), stated)
        chosen = _marks_as_trained(column, texts, point, comma, span, mark)
        for shown in _shown_marks(column):
            chosen[chosen != shown] = ""
        return chosen

    return _numbers(column, marks, span, strict=True)


def numbers_in(column: pd.Series, span: Span | None = None) -> np.ndarray:
    """As `numbers_as_trained` reads them, or an error about a cell that is no finite number."""
    return finite(column, numbers_as_trained(column, span), "number")


def mark_to_save(column: pd.Series) -> str | None:
    """The decimal mark of a training column, if `numbers_as_trained` could not do without it."""
    if not pd.api.types.is_string_dtype(column.dtype) or len(shown := _shown_marks(column)) != 1:
        return None
    separator = spelling_of(column).separator
    plain = PLAIN_TWOFOLD if separator in (",", None) else ""
    texts = distinct(column)[1]
    in_doubt = matches(texts, r"\D*[1-9]\d{0,2}[.,]\d{3}\D*") & ~matches(texts, plain)
    return shown.pop() if shown == {","} or separator == ";" or in_doubt.any() else None


def _numbers(column: pd.Series, marks: Callable[..., np.ndarray], span: Span | None, strict: bool) -> Parsed:
    """`marks` gets the texts that have two readings, and both. It gives each one's decimal mark, or ""."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64), np.zeros(len(column), bool)
    if is_mixed(column):  # a number among texts has one reading only
        column = column.map(lambda cell: f"{float(cell):.17e}" if isinstance(cell, Real | np.bool_) else cell)
    array = to_arrow(column)
    if is_temporal(array):
        return np.full(len(array), np.nan), flags(array.is_valid())
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    if any(test(array.type) for test in numeric):
        values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, np.zeros(len(values), bool)

    codes, texts = distinct(column, MISSING + PLACEHOLDERS)
    point, comma = readings(texts)
    values = np.where(np.isnan(point), comma, point)
    _check_percentages(column, texts, values, span)
    twofold = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    if twofold.any():
        chosen = np.full(len(texts), ".")
        chosen[twofold] = marks(texts.filter(twofold), point[twofold], comma[twofold])
        if strict and (chosen == "").any():
            raise _mark_in_doubt(column, np.append(chosen == "", False)[codes])
        values = np.where(chosen == ",", comma, values)
    return per_row(values, codes)


def _marks_as_trained(
    column: pd.Series,
    texts: pa.Array,
    point: np.ndarray,
    comma: np.ndarray,
    span: Span | None,
    mark: str | None,
) -> np.ndarray:
    """Each text's decimal mark, or "", whatever the other texts are."""
    separator = spelling_of(column).separator
    point_fits = _fits(point, span, 1.5)
    comma_fits = _fits(comma, span, 1.5)
    by_span = np.select([point_fits == comma_fits, point_fits], ["", "."], ",")
    if span and separator == ";":  # such files mostly have decimal commas, which whole numbers bear out
        has_whole_ends = (np.round(span) == span).all()
        by_span[(by_span == "") & ((comma == comma.round()) == has_whole_ends)] = ","

    presumed = np.full(len(texts), mark) if mark else np.where(_is_usual(column, texts), ".", "")
    is_far = ~_fits(np.where(presumed == ",", comma, point), span, _THOUSANDS_RATIO)
    overruled = is_far & (point_fits != comma_fits)
    if not mark and separator in (",", None):
        is_plain = matches(texts, PLAIN_TWOFOLD)
        if (doubts := overruled & is_plain).any():
            message = (
                f"Column {column.name!r} has {texts[doubts.argmax()].as_py()}, which is far below the range "
                f"of training. If its point separates thousands, set {option('decimal')} to comma."
            )
            warnings.warn(message, DerandWarning, stacklevel=2)
        overruled &= ~is_plain
    return np.where((presumed == "") | overruled, by_span, presumed)


def _fits(values: np.ndarray, span: Span | None, slack: float) -> np.ndarray:
    """Whether training saw such sizes. A far smaller number is less odd than a far larger one."""
    low, high = span or (-np.inf, np.inf)
    least = max(low, -high, 0)
    return (least / _THOUSANDS_RATIO <= np.abs(values)) & (np.abs(values) <= slack * max(-low, high))


def _is_usual(column: pd.Series, texts: pa.Array) -> np.ndarray:
    """Which texts have their mark as in 1,234.5, if nothing but the kind of file tells."""
    separator = spelling_of(column).separator
    if separator in (";", ""):
        return np.zeros(len(texts), bool)
    # A program that writes decimal commas rarely separates cells with commas.
    has_point = matches(texts, r".*\d\.\d.*")
    return np.where(has_point, ~matches(texts, f".*(?:{COMMA_CURRENCY}).*"), separator == ",")


def _shown_marks(column: pd.Series) -> set[str]:
    """The decimal mark that the user stated, or else those that the column shows."""
    spelling = spelling_of(column)
    if spelling.stated.decimal:
        return {spelling.stated.decimal}
    evidence = spelling.evidence(column.name, distinct(column, MISSING + PLACEHOLDERS)[1])
    return decimal_marks(evidence) or (
        set() if spelling.separator in (",", None) else marks_by_padding(evidence)
    )


def _mark_in_doubt(column: pd.Series, where: np.ndarray) -> DerandError:
    return DerandError(
        f"{cell(column, where)}, where the mark could separate decimals or thousands. "
        f"Set {option('decimal')} to point or comma."
    )


def _check_percentages(column: pd.Series, texts: pa.Array, values: np.ndarray, span: Span | None) -> None:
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


def to_levels(column: pd.Series) -> pd.Categorical:
    """The column as sorted text levels, each under its commonest spelling; missing values are NaN.

    Codes stay as typed. Only a column of nothing but ordinary numbers is respelled.

    >>> to_levels(pd.Series(["Male", " male", "Male", "?", "3.1", "3.10"])).tolist()
    ['Male', 'Male', 'Male', nan, '3.1', '3.10']
    >>> to_levels(pd.Series(["17.0", "17", "+1"])).tolist()
    ['17', '17', '1']
    """
    codes, texts = distinct(column)
    mark = "," if _twofold(column, texts).any() and _shown_marks(column) == {","} else "."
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


def look_up(
    column: pd.Series, codes: dict[str, int], missing: int = -1, same: Callable[[str], Hashable] = str
) -> np.ndarray:
    """Each row's entry in `codes`, whose keys are folded; -1 where there is none.

    A number that is not there as typed finds its other spelling, since spreadsheets drop zeros. So does any
    text to which `same` gives the same value.
    """
    rows, texts = distinct(column)
    typed = texts.to_pylist()
    found = [codes.get(fold(text), -1) for text in typed]
    if -1 in found:
        loose = regrouped(codes, lambda name: same(plainly(name)))
        spelling = spelling_of(column)
        marks = spelling.stated.decimal or (",." if spelling.separator == ";" else ".,")
        for place, is_twofold in enumerate(_twofold(column, texts)):
            for mark in marks if is_twofold else ".":
                if found[place] < 0:
                    found[place] = loose.get(same(fold(plainly(typed[place], mark))), -1)
    return np.array([*found, missing])[rows]


def regrouped(codes: dict[str, int], key: Callable[[str], Key]) -> dict[Key, int]:
    """The codes by a looser key; -1 where that leaves a choice."""
    found: dict[Key, int] = {}
    for name, code in codes.items():
        loose = key(name)
        found[loose] = code if found.get(loose, code) == code else -1
    return found


def _twofold(column: pd.Series, texts: pa.Array) -> np.ndarray:
    """Which texts are like `1.250`, and were not numbers in the first place."""
    found = matches(texts, r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    if found.any():
        written = [cell.strip() for cell in column.unique() if isinstance(cell, str)]
        found &= flags(pc.is_in(texts, pa.array(written, pa.string())))
    return found


def to_keys(column: pd.Series) -> np.ndarray:
    """Ids as int64, equal however they were saved: a whole number is itself, any other id its hash."""
    if pd.api.types.is_signed_integer_dtype(column.dtype) and not column.hasnans:
        return column.to_numpy(np.int64, copy=True)
    codes, texts = distinct(column)
    if (codes < 0).any():
        raise DerandError(f"{cell(column, codes < 0)}, but every row needs a key. Fill it in.")
    stated = spelling_of(column).stated.decimal
    twofold = _twofold(column, texts)
    if twofold.any() and not stated and _shown_marks(column) == {","}:
        raise _mark_in_doubt(column, twofold[codes])
    marks = np.where(twofold, stated or ".", ".").tolist()
    return np.array([_key(fold(text)) for text in map(plainly, texts.to_pylist(), marks)], np.int64)[codes]


def _key(text: str) -> int:
    if re.fullmatch(r"-?[0-9]{1,19}", text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _numbers_first(level: str) -> tuple[float, str]:
    return (float(level) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) else np.inf), level
