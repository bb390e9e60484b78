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
from derand_torch.tables.dates import date_orders
from derand_torch.tables.lines import (
    HEAD_ROWS,
    Row,
    filled,
    find_header,
    names_found,
    open_bytes,
    sheet_rows,
    text_rows,
)
from derand_torch.tables.options import DETECT, ReadOptions, option
from derand_torch.tables.text import fold, tidy
from derand_torch.tables.values import decimal_marks

CHUNK_CELLS = 1_000_000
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
) -> Iterator[pd.DataFrame]:
    """The table in chunks, indexed by data row from 0. Blank rows are not data rows.

    `expected` names help to find the header. `headerless` names the columns of a file that has none.
    """
    path = Path(path).expanduser()
    start = 0
    spelling = None
    with _readable(path):
        magic = _magic(path)
        separator = None
        if magic == b"PAR1":
            tables = _parquet_tables(path)
        else:
            if magic == b"PK\x03\x04":
                rows = sheet_rows(path, options, expected)
            else:
                rows, separator = text_rows(path, options, expected)
            tables = _row_tables(path, rows, options, expected, headerless)
        for table in tables:
            if not len(table):
                continue
            frame = table.to_pandas(types_mapper=_DTYPES.get, ignore_metadata=True)
            frame.index = pd.RangeIndex(start, start := start + len(frame))
            frame.attrs = spelling = spelling or _spelling(table, options, separator)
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
        return pq.ParquetFile(file).metadata.num_rows if _magic(path) == b"PAR1" else None


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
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


def _magic(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(4)


def _parquet_tables(path: Path) -> Iterator[pa.Table]:
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
        # Typed cells are far smaller than cells of text, so a chunk holds more of them.
        for batch in parquet.iter_batches(max(1, 4 * CHUNK_CELLS // max(1, len(names))), columns=names):
            yield pa.table(batch.columns, names=_unique_names(batch.schema.names))


def _row_tables(
    path: Path, rows: Iterator[Row], options: ReadOptions, expected: Sequence[str], headerless: Sequence[str]
) -> Iterator[pa.Table]:
    head = list(islice(rows, HEAD_ROWS + (options.header_row or 0)))
    if not any(map(filled, head)):
        return
    if options.header_row:
        start = options.header_row
        if start > len(head) or not filled(head[start - 1]):
            raise DerandError(
                f"Row {start} of {path} is empty, so it is no header. Correct {option('header_row')}."
            )
    else:
        start = find_header(head, expected or headerless) + 1
    header = head[start - 1]
    if headerless and len(header) == len(headerless) and not any(names_found([header], headerless)):
        header = list(headerless)
        start = start - 1
    elif not options.header_row and any(filled(row) >= max(filled(header), 3) for row in head[: start - 1]):
        raise DerandError(
            f"Row {start} of {path} looks like the header, but rows of data stand above it. "
            f"Remove them or set {option('header_row')}."
        )

    names = _unique_names(header)
    width = len(header)
    body = _even_rows(path, chain(head[start:], rows), header, start, padded=_magic(path) == b"PK\x03\x04")
    while batch := list(islice(body, max(1, CHUNK_CELLS // width))):
        cells = pc.utf8_trim_whitespace(pa.array(list(chain.from_iterable(batch)), pa.large_string()))
        yield pa.table(
            {names[index]: cells.take(np.arange(index, len(cells), width)) for index in range(width)}
        )


def _even_rows(path: Path, rows: Iterator[Row], header: Row, start: int, padded: bool) -> Iterator[Row]:
    """The rows that hold data, each as wide as the header."""
    width = len(header)
    short = 0
    first_short = 0
    last_number = 0
    last = header
    for number, row in enumerate(rows, start + 1):
        if len(row) == width and row[0].strip() and row != header:
            last_number = number
            last = row
            yield row
        elif filled(row[width:]):
            raise DerandError(
                f"Row {number} of {path} has {len(row)} cells, but the header in row {start} has {width}. "
                f"Quote cells holding the separator, or set {option('separator')} or {option('header_row')}."
            )
        elif row == header:
            raise DerandError(f"Row {number} of {path} repeats the header. Remove it.")
        elif filled(row) or (width == 1 and row == [""]):
            if len(row) < width and not padded and filled(header[len(row) :]):
                short = short + 1
                first_short = first_short or number
            last_number = number
            last = row
            yield row[:width] + [""] * (width - len(row))
    if (
        last_number
        and filled(last) < width
        and fold(last[0]).rstrip(":") in ("total", "totals", "grand total")
    ):
        raise DerandError(f"Row {last_number} of {path} is a total, not a data row. Remove it.")
    if short:
        message = f"{path} has short rows ({short:,}, from row {first_short}). Their last cells are missing."
        warnings.warn(message, DerandWarning, stacklevel=2)


def _unique_names(header: Sequence[str]) -> list[str]:
    """Names for unnamed and repeated columns. A repeat gains only a space, so using it is refused."""
    names: dict[str, None] = {}
    for index, text in enumerate(header):
        name = tidy(text) or f"Unnamed: {index}"
        while name in names:
            name += " "
        names[name] = None
    return list(names)


def _spelling(table: pa.Table, options: ReadOptions, separator: str | None) -> dict[str, object]:
    """How the file writes numbers and dates, judged once, by its first chunk."""
    textual = (pa.string(), pa.large_string())
    columns = [column.unique().cast(pa.string()) for column in table.columns if column.type in textual]
    texts = pa.chunked_array(columns, pa.string()).combine_chunks().drop_null()
    # A program that writes decimal commas does not separate cells with commas.
    marks = decimal_marks(texts) or ({"."} if separator in (",", None) else set())
    orders = date_orders(texts)
    spelling: dict[str, object] = {}
    for name, shown in (("decimal", marks), ("day_first", orders)):
        stated = getattr(options, name)
        spelling[f"{name}_stated"] = stated is not None
        spelling[name] = shown.pop() if stated is None and len(shown) == 1 else stated
    return spelling
