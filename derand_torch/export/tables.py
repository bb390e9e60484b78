"""Tables written for people to open."""

import re
from typing import Any

import pandas as pd

# A sign starts a formula too, unless all that follows it is a number.
_FORMULA = re.compile(r"[\t\r]|\s*[=@]|\s*[+-](?!(\d+[.,]?\d*|[.,]\d+)?([eE][+-]?\d+)?%?\Z)")


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy in which text that a spreadsheet would run as a formula starts with an apostrophe.

    >>> spreadsheet_safe(pd.DataFrame({"@a": ["=1+1", "-1", "<=50K", "-A1"]})).to_dict("list")
    {"'@a": ["'=1+1", '-1', '<=50K', "'-A1"]}
    """
    safe = frame.copy()
    for index, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "O" and any(_as_text(cell) is not cell for cell in column.unique()):
            safe.isetitem(index, column.astype(object).map(_as_text))
    return safe.rename(columns=_as_text, index=None if frame.index.dtype.kind != "O" else _as_text)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
