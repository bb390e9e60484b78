"""Tables written for people to open."""

import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd

from derand_torch.atomic import is_stream, staged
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
        if column.dtype.kind in "OU" and any(_as_text(cell) is not cell for cell in column.unique().tolist()):
            safe.isetitem(index, column.astype(object).map(_as_text))
    return safe.rename(columns=_as_text, index=None if frame.index.dtype.kind != "O" else _as_text)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(frames: Iterable[pd.DataFrame], file: IO[str], separator: str = ",") -> None:
    for index, frame in enumerate(frames):
        spreadsheet_safe(frame).to_csv(
            file, sep=separator, header=not index, index=False, lineterminator="\n"
        )


def write_table(frames: Iterable[pd.DataFrame], path: str | Path, kept: int = 0) -> None:
    """Write one table, a frame at a time, in the format that the name's ending stands for, or else CSV.

    The first `kept` columns are copies of the user's, which a workbook holds as text without an apostrophe.
    """
    name = Path(path).name.lower()
    ending = Path(name.removesuffix(".gz")).suffix
    compressed = name.endswith(".gz")
    if ending in _OTHER_FORMATS or (compressed and ending in _BINARY):
        raise DerandError(
            f"{path} names a format that cannot be written. "
            "End the name in .csv, .tsv, .json, .jsonl, .csv.gz, .parquet or .xlsx."
        )
    if ending in _BINARY:
        with staged(path, overwrite=True) as scratch:
            if ending == ".xlsx":
                _write_xlsx(frames, scratch, kept)
            else:
                _write_parquet(frames, scratch)
        return
    opener: Any = gzip.open if compressed else open
    destination = nullcontext(Path(path).expanduser()) if is_stream(path) else staged(path, overwrite=True)
    with destination as place, opener(place, "at", encoding="utf-8", newline="") as file:
        _TEXT.get(ending, write_csv)(frames, file)


def _records(frames: Iterable[pd.DataFrame]) -> Iterator[str]:
    for frame in frames:
        for record in frame.astype(object).where(frame.notna(), None).to_dict("records"):
            yield json.dumps(record, ensure_ascii=False, default=str)


def _write_json(frames: Iterable[pd.DataFrame], file: IO[str]) -> None:
    file.write("[")
    file.writelines(f"{',' if index else ''}\n{record}" for index, record in enumerate(_records(frames)))
    file.write("\n]\n")


def _write_json_lines(frames: Iterable[pd.DataFrame], file: IO[str]) -> None:
    file.writelines(f"{record}\n" for record in _records(frames))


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


def _write_xlsx(frames: Iterable[pd.DataFrame], path: Path, kept: int) -> None:
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    rows = 0
    sheet = book.create_sheet()
    try:
        for frame in frames:
            own = frame.iloc[:, :kept]
            ours = spreadsheet_safe(frame.iloc[:, kept:])
            if not rows:
                sheet.append([*(_text_cell(sheet, name) for name in own), *ours.columns])
            if (rows := rows + len(frame)) > _SHEET_ROWS:
                raise DerandError(f"A sheet holds {_SHEET_ROWS:,} rows. Write a .csv or .parquet file.")
            for copied, row in zip(own.astype(object).to_numpy(), ours.itertuples(index=False), strict=True):
                # A spreadsheet rounds long numbers, such as keys and fingerprints.
                cells = [str(n) if isinstance(n, int) and abs(n) >= 10**15 else n for n in row]
                sheet.append([*(_text_cell(sheet, value) for value in copied), *cells])
    finally:
        book.save(path)  # also after an error: it is what removes the sheet's temporary file


def _text_cell(sheet: Any, value: Any) -> Any:
    """A cell that no spreadsheet takes for a formula, a number or a date."""
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils.exceptions import IllegalCharacterError

    if pd.isna(value) is True:
        return None
    try:
        cell = WriteOnlyCell(sheet, str(value))
    except IllegalCharacterError:
        raise DerandError(
            f"A sheet cannot hold the control characters in {value!r}. Write a .csv file."
        ) from None
    cell.data_type = "s"
    cell.number_format = "@"  # so that it stays text when it is edited
    return cell


_BINARY = (".parquet", ".pq", ".xlsx")
_TEXT: dict[str, Callable[[Iterable[pd.DataFrame], IO[str]], None]] = {
    ".tsv": partial(write_csv, separator="\t"),
    ".tab": partial(write_csv, separator="\t"),
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
# Endings under which no program would expect CSV.
_OTHER_FORMATS = {
    *(".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".pdf", ".doc", ".docx", ".html", ".htm", ".md"),
    *(".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz"),
    *(".feather", ".arrow", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz", ".pkl", ".pickle"),
    *(".xml", ".yaml", ".yml", ".db", ".sqlite", ".dta", ".sav", ".sas7bdat", ".rds", ".mat"),
}
