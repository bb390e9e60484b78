"""How a file was saved: the user's settings, and what the reader found."""

import codecs
import json
import re
import shlex
from dataclasses import dataclass
from typing import Self

import pandas as pd
import pyarrow as pa

from derand_torch.errors import DerandError
from derand_torch.tables.text import distinct


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. Whatever is None is detected."""

    separator: str | None = None  # one character, or "tab"
    decimal: str | None = None  # "." or ",", or "point" or "comma"
    encoding: str | None = None
    header_row: int | None = None  # counted from 1, as an editor or a spreadsheet shows it; 0 for none
    sheet: str | int | None = None  # a name, or a position counted from 1
    day_first: bool | None = None

    def __post_init__(self) -> None:
        # Marks are awkward to quote on a command line, so each has a name too.
        marks = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "point": "."}
        for name in ("separator", "decimal"):
            object.__setattr__(self, name, marks.get(getattr(self, name), getattr(self, name)))
        for name, valid, wanted in (
            ("separator", len(str(self.separator)) == 1, "one character, or tab, comma or semicolon"),
            ("decimal", self.decimal in (".", ","), "point or comma"),
            ("encoding", _is_encoding(str(self.encoding)), "an encoding such as utf-8 or cp1252"),
            (
                "header_row",
                isinstance(self.header_row, int) and self.header_row >= 0,
                "a row from 1, or 0 for none",
            ),
            ("day_first", isinstance(self.day_first, bool), "true or false"),
        ):
            if getattr(self, name) is not None and not valid:
                raise DerandError(
                    f"{getattr(self, name)!r} is no valid {name}. Set {option(name)} to {wanted}."
                )


def option(name: str) -> str:
    """An option as it is spelled in training and in prediction.

    >>> option("day_first")
    'dataset.day_first=... (--day-first for predict and audit)'
    """
    return f"dataset.{name}=... (--{name.replace('_', '-')} for predict and audit)"


def setting(name: str, value: list[str] | dict[str, str]) -> str:
    """A setting as it can be pasted into a shell.

    >>> print(setting("missing", ["Waived", "n, a"]), setting("types", {"zip": "category"}))
    'dataset.missing=[Waived,"n, a"]' 'dataset.types={zip:category}'
    """

    def quoted(word: str) -> str:
        return word if re.fullmatch(r"[A-Za-z]+", word) else json.dumps(word, ensure_ascii=False)

    if isinstance(value, dict):
        return shlex.quote(f"dataset.{name}={{{','.join(map(':'.join, value.items()))}}}")
    return shlex.quote(f"dataset.{name}=[{','.join(map(quoted, value))}]")


def _is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
    except LookupError:
        return False
    return True


DETECT = ReadOptions()


@dataclass(frozen=True, eq=False)
class Spelling:
    """How a file writes numbers and dates. It goes along with the columns, in `DataFrame.attrs`."""

    stated: ReadOptions = DETECT
    separator: str | None = None  # a comma for Parquet too, "" for a workbook, and None for a user's frame
    first_chunk: pd.DataFrame | None = None

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # pandas copies `attrs` with every column that is taken

    def evidence(self, name: object, texts: pa.Array) -> pa.Array:
        """A column's `texts` and those of its first chunk, so that all its chunks are read alike."""
        first = None if self.first_chunk is None else self.first_chunk.get(name)
        if first is None or not pd.api.types.is_string_dtype(first.dtype):
            return texts
        return pa.concat_arrays([texts, distinct(first)[1]])


def spelling_of(column: pd.Series) -> Spelling:
    return column.attrs.get("spelling") or Spelling()
