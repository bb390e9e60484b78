"""Delimited text and workbooks as rows of text cells, and where a table starts among them."""

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from derand_torch.errors import DerandError, nearest
from derand_torch.tables.options import ReadOptions, option
from derand_torch.tables.text import fold, fold_name

HEAD_ROWS = 200  # a file's form is judged by these
HEADER_ROWS = 50  # the header is among so many rows that are not blank
Row = list[str]


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def text_rows(path: Path, options: ReadOptions, expected: Sequence[str]) -> tuple[Iterator[Row], str]:
    """The rows of a delimited file, and its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    lines = _lines(path, options.encoding or _encoding(path))
    head = list(islice(lines, HEAD_ROWS))
    separator = options.separator or max("\t;,|", key=lambda mark: _fit(head, mark, expected))
    return _split(path, chain(head, lines), separator), separator


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
        try:
            # In blocks of whole lines, since reading a compressed file by the line is slow.
            while block := file.read(2**20) + file.readline():
                # A byte-order mark, and the end-of-file mark of old Windows programs.
                yield from io.StringIO(block.lstrip("\ufeff").rstrip("\x1a"), newline="")
        except UnicodeError as error:
            raise DerandError(f"{path} is not {encoding} text. Set {option('encoding')}.") from error


def _split(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True)
    line = 0
    try:
        for row in reader:
            if ended:  # only an open quote makes the parser look past the last line for the end of a row
                raise csv.Error
            line = reader.line_num
            yield row
    except csv.Error as error:
        raise DerandError(f"Line {line + 1} of {path} opens a quote that never closes. Close it.") from error


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        block = file.read(2**20)
        if block.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        even = block[:2000:2].count(0)
        odd = block[1:2000:2].count(0)
        if max(even, odd) > 10 * min(even, odd) + 1:
            return "utf-16-le" if odd > even else "utf-16-be"
        if even or odd:
            raise DerandError(f"{path} is not a table that can be read. Save it as CSV, Parquet or xlsx.")
        # The first accent may be in the last line, so all of the file has a say.
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        accented = False
        invalid = False
        while block:
            block, last = file.read(2**20), block
            if not (text := decoder.decode(last, final=not block)).isascii():
                invalid = invalid or bool(re.search("[\udc80-\udcff]", text))
                accented = accented or bool(re.search("[\xa0-\xff\ufeff]", text))
    if invalid and accented:
        raise DerandError(
            f"{path} mixes UTF-8 with another encoding. Save it again or set {option('encoding')}."
        )
    return "cp1252" if invalid else "utf-8"


def _fit(head: list[str], separator: str, expected: Sequence[str]) -> tuple[int, int]:
    """How well a separator explains the first lines: by the names it finds, then by rows of one width."""
    rows = [row for row in csv.reader(head, delimiter=separator, skipinitialspace=True) if filled(row)]
    if not rows:
        return 0, 0
    width, count = Counter(map(len, rows)).most_common(1)[0]
    return max(names_found(rows[:HEADER_ROWS], expected)), count if width > 1 else 0


def sheet_rows(path: Path, options: ReadOptions, expected: Sequence[str]) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs write wrong ones, which would cut the table short
        return ([_cell_text(value) for value in row] for row in sheet.iter_rows(values_only=True))

    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if options.sheet is not None:
        titles = {str(number): title for number, title in enumerate(sheets, 1)}
        titles |= {fold(title): title for title in sheets}
        if fold(options.sheet) not in titles:
            raise DerandError(f"{path} has no sheet {options.sheet!r}. {nearest(options.sheet, sheets)}")
        return rows(sheets[titles[fold(options.sheet)]])
    scores = {}
    for title, sheet in sheets.items():
        if head := [row for row in islice(rows(sheet), HEAD_ROWS) if filled(row)]:
            is_table = len(head) > 1 and max(map(filled, head)) > 1
            scores[title] = (max(names_found(head, expected)), is_table, sheet.sheet_state == "visible")
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise DerandError(f"{path} has tables in the sheets {best}. Choose one with {option('sheet')}.")
    return rows(sheets[best[0]]) if best else iter([])


def _cell_text(value: object) -> str:
    text = "" if value is None else str(value)
    # A fourth decimal keeps a numeric cell from looking like a number with a thousands mark.
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." else text


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def names_found(rows: list[Row], expected: Sequence[str]) -> list[int]:
    """How many of the expected names each row holds."""
    names = set(map(fold_name, expected))
    # Data rows are mostly numbers, and folding every one of them would be slow on wide tables.
    return [
        len(names & {fold_name(cell) for cell in row if cell in names or not cell[:1].isdigit()})
        if names
        else 0
        for row in rows
    ]


def find_header(head: list[Row], expected: Sequence[str]) -> int:
    """The first row that holds the most expected names and is as full as the table below it."""
    candidates = [index for index, row in enumerate(head) if filled(row)][:HEADER_ROWS]
    width = max(filled(head[index]) for index in candidates)
    found = names_found(head[: candidates[-1] + 1], expected)

    def is_full(row: Row) -> bool:
        unnamed_index = not row[0].strip()
        return filled(row) + unnamed_index >= 0.8 * width and filled(row) >= min(width, 2)

    return max(candidates, key=lambda index: (found[index], is_full(head[index])))
