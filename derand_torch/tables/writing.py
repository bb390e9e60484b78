"""Tables written for people to open."""

import gzip
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd

from derand_torch.atomic import staged
from derand_torch.errors import DerandError

_SHEET_ROWS = 2**20 - 1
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


def write_csv(frames: Iterable[pd.DataFrame], file: IO[str]) -> None:
    for index, frame in enumerate(frames):
        spreadsheet_safe(frame).to_csv(file, header=not index, index=False, lineterminator="\n")


def write_table(frames: Iterable[pd.DataFrame], path: str | Path) -> None:
    """Write one table, a frame at a time: Parquet or xlsx by the name's ending, and otherwise CSV."""
    suffix = Path(path).suffix.lower()
    with staged(path, overwrite=True) as scratch:
        if suffix in _BINARY:
            _BINARY[suffix](frames, scratch)
        else:
            opener: Any = gzip.open if suffix == ".gz" else open
            with opener(scratch, "wt", encoding="utf-8", newline="") as file:
                write_csv(frames, file)


def _write_parquet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Labels may mix text and numbers, as 3 and "not 3" do, and a Parquet column cannot.
    texts = (frame.astype(dict.fromkeys(frame.columns[frame.dtypes == "object"], str)) for frame in frames)
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in texts)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _write_xlsx(frames: Iterable[pd.DataFrame], path: Path) -> None:
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    rows = 0
    sheet = book.create_sheet()
    try:
        for frame in map(spreadsheet_safe, frames):
            if not rows:
                sheet.append(list(frame.columns))
            if (rows := rows + len(frame)) > _SHEET_ROWS:
                raise DerandError(f"A sheet holds {_SHEET_ROWS:,} rows. Write a .csv or .parquet file.")
            for row in frame.itertuples(index=False, name=None):
                # A spreadsheet rounds long numbers, such as keys and fingerprints.
                sheet.append([str(n) if isinstance(n, int) and abs(n) >= 10**15 else n for n in row])
    finally:
        book.save(path)  # also after an error: it is what removes the sheet's temporary file


_BINARY = {".parquet": _write_parquet, ".xlsx": _write_xlsx}
