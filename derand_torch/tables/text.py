"""Raw cells of any type as text, and column names as people type them."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError, nearest

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n")
# These can be real categories, so they mean "missing" only among numbers, booleans and dates.
PLACEHOLDERS = ("none", "-", "--", "–", "—", ".", "..", "n.a.", "missing", "unknown")
UNCALCULATED = "#UNCALCULATED!"  # stands for a formula's result, so that only a column in use is refused
_TYPOGRAPHY = str.maketrans("‘’“”–—", "''\"\"--", "\u200b\ufeff")


def tidy(text: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def fold(text: object) -> str:
    """What two spellings of one name or label have in common.

    >>> fold("  New   YORK ")
    'new york'
    """
    return tidy(str(text).translate(_TYPOGRAPHY)).casefold()


def fold_name(name: object) -> str:
    """Like `fold`, for headers, where `hours-per-week` and `Hours per week` are one name."""
    return _fold_header(str(name))


@lru_cache(maxsize=4096)  # every call of a model looks for the same names
def _fold_header(name: str) -> str:
    return fold(re.sub("[-_.]", " ", name))


def column_names(text: str) -> list[str]:
    """The names in a list as people type one.

    >>> column_names('id, "name, first"')
    ['id', 'name, first']
    """
    return list(dict.fromkeys(next(csv.reader([text], skipinitialspace=True))))


def find_columns(names: Iterable[str], columns: Iterable[object]) -> list:
    """The column that each name refers to."""
    names = list(names)
    columns = list(columns)
    by_name: dict[str, list] = {}
    for column in columns:
        by_name.setdefault(fold_name(column), []).append(column)
    alikes = [by_name.get(fold_name(name), []) for name in names]
    if not all(alikes):
        raise DerandError(no_column(names, columns))
    return [
        alike[0] if len(alike) == 1 else _exact(name, alike)
        for name, alike in zip(names, alikes, strict=True)
    ]


def _exact(name: str, alike: list) -> object:
    exact = [column for column in alike if tidy(column) == tidy(name)] or alike
    if len(exact) > 1:
        raise DerandError(f"The table has {len(exact)} columns named {name!r}. Rename all but one.")
    return exact[0]


def no_column(names: Iterable[str], columns: Iterable[object]) -> str:
    """A message about those of the names that no column has."""
    wanted = {fold_name(name): name for name in names}
    present = {fold_name(column): column for column in columns}
    absent = [name for key, name in wanted.items() if key not in present]
    spare = [column for key, column in present.items() if key not in wanted]
    listed = ", ".join(map(repr, absent[:8])) + (f" and {len(absent) - 8} more" if absent[8:] else "")
    return f"The table has no column {listed}. {nearest(absent[0], spare) or 'Add it.'}"


def column_of(frame: pd.DataFrame, name: str) -> pd.Series:
    return frame[find_columns([name], frame.columns)[0]]


def is_mixed(column: pd.Series) -> bool:
    """Whether it holds Python objects of several types, of which Arrow would make one."""
    return column.dtype == object and len(set(map(type, column.dropna().to_numpy()))) > 1


def as_text(cell: object) -> str:
    """One text for a number, since a missing value turns a column's integers into floats."""
    is_whole = isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer()
    return str(int(cell) if is_whole else cell)  # type: ignore[call-overload]


def to_arrow(column: pd.Series) -> pa.Array:
    array = None
    if not is_mixed(column):
        with suppress(pa.ArrowException, OverflowError):
            array = pa.array(column, from_pandas=True)
    if array is None:
        cells = zip(column, column.isna(), strict=True)
        array = pa.array([None if is_missing else as_text(cell) for cell, is_missing in cells])
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def is_temporal(array: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(array.type) or pa.types.is_date(array.type))


def distinct(column: pd.Series, missing: tuple[str, ...] = MISSING) -> tuple[np.ndarray, pa.Array]:
    """Each row's code (-1 where missing), and the trimmed text of each code.

    Parsing the distinct values alone is what keeps columns of text fast.
    """
    array = to_arrow(column)
    try:
        encoded = (array.cast(pa.string()) if pa.types.is_null(array.type) else array).dictionary_encode()
        texts = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string()))
    except pa.ArrowException as error:
        raise DerandError(
            f"Column {column.name!r} holds {array.type} values, which cannot be encoded. "
            "Convert it to numbers or text, or list it in dataset.drop."
        ) from error
    present = ~flags(pc.is_in(pc.utf8_lower(texts), pa.array(missing)))
    codes = np.append(np.where(present, present.cumsum() - 1, -1), -1)
    rows = encoded.indices.fill_null(-1).to_numpy()
    if (formula := pc.index(texts, UNCALCULATED).as_py()) >= 0:
        raise DerandError(
            f"Column {column.name!r} has a formula that was never calculated, in row "
            f"{column.index[(rows == formula).argmax()]} (counted from 0). Open the file in a spreadsheet "
            "program and save it."
        )
    return codes[rows], texts.filter(present)


def flags(mask: pa.Array) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def cell(column: pd.Series, where: np.ndarray) -> str:
    """The start of a message about the first of the cells marked in `where`."""
    first = int(where.argmax())
    others = int(where.sum()) - 1
    value = column.iloc[first]
    shown = "no value" if pd.isna(value) or not str(value) else repr(str(value)[:60])
    more = f", the first of {others + 1:,} such rows" if others else ""
    return f"Column {column.name!r} has {shown} in row {column.index[first]} (counted from 0){more}"
