"""One reader for CSV, TSV, Parquet and xlsx, for training and for prediction.

Parquet columns keep their types. All other cells come as text, for `values` and `dates` to interpret.
"""

import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.delimited import text_rows
from derand_torch.tables.formats import format_of, open_bytes
from derand_torch.tables.header import (
    HEAD_ROWS,
    IF_NO_HEADER,
    Row,
    filled,
    find_header,
    is_numbered,
    unique_names,
)
from derand_torch.tables.options import DETECT, ReadOptions, Spelling, option
from derand_torch.tables.sheets import sheet_rows
from derand_torch.tables.text import fold, tidy

CHUNK_CELLS = 1_000_000
_TOTALS = ("total", "totals", "grand total")
# Ids stay exact beside missing values, and text stays in Arrow's memory.
_DTYPES = {
    pa.int64(): pd.Int64Dtype(),
    pa.string(): pd.StringDtype("pyarrow"),
    pa.large_string(): pd.StringDtype("pyarrow"),
}


def read_chunks(
    path: str | Path,
    options: ReadOptions = DETECT,
    *,
    expected: Sequence[str] = (),
    headerless: Sequence[str] = (),
    as_typed: bool = False,
) -> Iterator[pd.DataFrame]:
    """The table in chunks, indexed by data row from 0. Blank rows are not data rows.

    `expected` names help to find the sheet and the header.
    `headerless` names the columns of a file that has none.
    `as_typed` gives the same chunks for copying: cells keep their spaces, padding zeros and Parquet types.
    """
    path = Path(path).expanduser()
    start = 0
    spelling = None
    with _readable(path):
        tables, separator = _tables(path, options, expected, headerless, as_typed)
        for table in _with_unique_names(path, filter(len, tables)):
            frame = table.to_pandas(
                types_mapper=pd.ArrowDtype if as_typed else _DTYPES.get, ignore_metadata=True
            )
            frame.index = pd.RangeIndex(start, start := start + len(frame))
            spelling = spelling or Spelling(options, separator, frame.copy(deep=False))
            frame.attrs = {"spelling": spelling}
            yield frame
    if not start:
        raise DerandError(f"{path} is empty: it has no data rows. It needs a header and at least one row.")


def read_table(
    path: str | Path,
    options: ReadOptions = DETECT,
    *,
    expected: Sequence[str] = (),
    headerless: Sequence[str] = (),
) -> pd.DataFrame:
    return pd.concat(read_chunks(path, options, expected=expected, headerless=headerless))


def count_rows(path: str | Path) -> int | None:
    """The number of data rows, where the file states it."""
    import pyarrow.parquet as pq

    path = Path(path).expanduser()
    with _readable(path), open_bytes(path) as file:
        return pq.ParquetFile(file).metadata.num_rows if format_of(path) == "parquet" else None


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        if path.is_fifo() or path.is_char_device():
            raise DerandError(
                f"{path} is a pipe or a device, which can be read only once. Save it to a file."
            )
        yield
    except (FileNotFoundError, IsADirectoryError) as error:
        raise DerandError(
            f"There is no file {path}. Give the path of a CSV, Parquet or xlsx file."
        ) from error
    except PermissionError as error:
        raise DerandError(f"{path} may not be read. Check its permissions.") from error
    except (OSError, EOFError, KeyError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise DerandError(
            f"{path} is damaged or of another format ({tidy(error)}). Save it again as CSV, Parquet or xlsx."
        ) from error


def _tables(
    path: Path, options: ReadOptions, expected: Sequence[str], headerless: Sequence[str], as_typed: bool
) -> tuple[Iterator[pa.Table], str]:
    """The file's chunks, and its separator as `Spelling` holds it."""
    format = format_of(path)
    if format == "parquet":
        return _parquet_tables(path), ","
    names = () if options.header_row == 0 or is_numbered(headerless) else expected
    if format == "xlsx":
        rows = sheet_rows(path, options.sheet, names, as_typed)
        separator = ""
    else:
        rows, separator = text_rows(path, options, names, as_typed)
    return _row_tables(path, rows, options, expected, headerless, as_typed, separator), separator


def _parquet_tables(path: Path) -> Iterator[pa.Table]:
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
        # Typed cells are far smaller than cells of text, so a chunk holds more of them.
        for batch in parquet.iter_batches(max(1, 4 * CHUNK_CELLS // max(1, len(names))), columns=names):
            yield pa.table(batch.columns, names=batch.schema.names)


def _row_tables(
    path: Path,
    rows: Iterator[Row],
    options: ReadOptions,
    expected: Sequence[str],
    headerless: Sequence[str],
    as_typed: bool,
    separator: str,
) -> Iterator[pa.Table]:
    head = list(islice(rows, HEAD_ROWS + (options.header_row or 0)))
    if not any(map(filled, head)):
        return
    header, start = find_header(path, head, options.header_row, expected, headerless)
    width = len(header)
    body = _even_rows(path, chain(head[start:], rows), header, start, separator)
    # Flat, since a list of rows would keep the garbage collector busy.
    while batch := list(chain.from_iterable(islice(body, max(1, CHUNK_CELLS // width)))):
        cells = pa.array(batch, pa.large_string())
        cells = cells if as_typed else pc.utf8_trim_whitespace(cells)
        yield pa.table([cells.take(np.arange(index, len(cells), width)) for index in range(width)], header)


def _even_rows(path: Path, rows: Iterator[Row], header: Row, start: int, separator: str) -> Iterator[Row]:
    """The rows that hold data, each as wide as the header."""
    width = len(header)
    repeat = header if start else None
    short = []
    blank = []
    first_number = 0
    last_number = 0
    last = header
    for number, row in enumerate(rows, start + 1):
        if len(row) != width or not row[0].strip() or row == repeat:
            if filled(row[width:]):
                raise DerandError(
                    f"Row {number} of {path} has {len(row)} cells, but row {start or first_number} has "
                    f"{width}. Quote cells holding the separator, or set {option('separator')} or "
                    f"{option('header_row')}."
                )
            if row == repeat:
                raise DerandError(f"Row {number} of {path} repeats the header. Remove it. {IF_NO_HEADER}")
            if not filled(row) and not (width == 1 and row == [""]):
                blank.append(number)
                continue
            if separator and filled(header[len(row) :]):  # a workbook omits a row's last empty cells
                if separator == " ":
                    raise DerandError(
                        f"Row {number} of {path} lacks a cell, and spaces do not show which. Write NA there."
                    )
                short.append(number)
            row = row[:width] + [""] * (width - len(row))
        first_number = first_number or number
        last_number = number
        last = row
        yield row
    if last_number and filled(last) < width and fold(last[0]).rstrip(":") in _TOTALS:
        raise DerandError(f"Row {last_number} of {path} is a total, not a data row. Remove it.")
    if short:
        _warn(f"{path} has short rows ({len(short):,}, from row {short[0]}). Their last cells are missing.")
    if between := [number for number in blank if first_number < number < last_number]:
        _warn(
            f"{path} has blank rows between its data rows ({len(between):,}, from row {between[0]}). "
            "They are skipped, so the rows after them move up."
        )


def _with_unique_names(path: Path, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """A warning names each repeated column that is no mere copy."""
    told = set()
    for table in tables:
        given = list(map(tidy, table.column_names))
        table = table.rename_columns(unique_names(given))
        for original, name in zip(given, table.column_names, strict=True):
            if original not in ("", name) and name not in told and not table[name].equals(table[original]):
                told.add(name)
                _warn(f"{path} has columns named {original!r} that differ. The later one is named {name!r}.")
        yield table


def _warn(message: str) -> None:
    warnings.warn(message, DerandWarning, stacklevel=3)
