"""A workbook's table as rows of text cells."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.tables.formats import open_bytes
from derand_torch.tables.header import HEAD_ROWS, Row, filled, names_found
from derand_torch.tables.options import option
from derand_torch.tables.text import UNCALCULATED, fold


def sheet_rows(
    path: Path, sheet: str | int | None, expected: Sequence[str], as_typed: bool = False
) -> Iterator[Row]:
    with open_bytes(path) as file:
        content = file.read()
    book = _open(content, data_only=True)
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    title = _likeliest_sheet(path, sheets, expected) if sheet is None else _named_sheet(path, sheets, sheet)
    if title is None:
        return
    formulas = _formula_rows(content, title)
    for number, cells in enumerate(_cells(sheets[title]), 1):
        row = [_shown_text(cell) if as_typed else _cell_text(cell.value) for cell in cells]
        # A formula without a result looks like a formatted empty cell, until the sheet is read for formulas.
        if any(cell.value is None and cell.data_type == "n" and hasattr(cell, "row") for cell in cells):
            written = next(written for position, written in formulas if position == number)
            for index, cell in enumerate(cells):
                if cell.value is None and cell.data_type == "n" and written[index].data_type == "f":
                    row[index] = UNCALCULATED
        yield row


@contextmanager
def _as_damage() -> Iterator[None]:
    """openpyxl has no error of its own for a broken file."""
    try:
        yield
    except (SyntaxError, ValueError, TypeError, IndexError) as error:
        raise OSError(f"a sheet cannot be read: {error}") from error


def _open(content: bytes, data_only: bool) -> Any:
    import openpyxl

    with _as_damage():
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)


def _cells(sheet: Any) -> Iterator[tuple]:
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut the table short
    with _as_damage():
        yield from sheet.iter_rows()


def _formula_rows(content: bytes, title: str) -> Iterator[tuple[int, tuple]]:
    yield from enumerate(_cells(_open(content, data_only=False)[title]), 1)


def _named_sheet(path: Path, sheets: dict[str, Any], sheet: str | int) -> str:
    titles = {str(number): title for number, title in enumerate(sheets, 1)}
    titles |= {fold(title): title for title in sheets}
    if fold(sheet) not in titles:
        raise DerandError(f"{path} has no sheet {sheet!r}. {nearest(sheet, sheets)}")
    return titles[fold(sheet)]


def _likeliest_sheet(path: Path, sheets: dict[str, Any], expected: Sequence[str]) -> str | None:
    """The first of the sheets with the most expected names, or None if all are empty."""
    scores = {}
    for title, sheet in sheets.items():
        rows = ([_cell_text(cell.value) for cell in cells] for cells in islice(_cells(sheet), HEAD_ROWS))
        if head := list(filter(filled, rows)):
            is_table = len(head) > 1 and max(map(filled, head)) > 1
            scores[title] = (max(names_found(head, expected)), is_table, sheet.sheet_state == "visible")
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        tables = f"{path} has tables in the sheets {best}."
        if not scores[best[0]][0]:
            raise DerandError(f"{tables} Choose one with {option('sheet')}.")
        message = f"{tables} Only {best[0]!r} is read. For another, set {option('sheet')}."
        warnings.warn(message, DerandWarning, stacklevel=2)
    return next(iter(best), None)


def _cell_text(value: object) -> str:
    text = "" if value is None else str(value)
    # A fourth decimal keeps a numeric cell from looking like a number with a thousands mark.
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." else text


def _shown_text(cell: Any) -> str:
    """As it was typed: the format 00000 shows 7 as 00007, and a date has no time of day."""
    value = cell.value
    if type(value) is int and set(cell.number_format or "") == {"0"}:
        return f"{value:0{len(cell.number_format)}}"
    if isinstance(value, datetime) and value.time() == time.min:
        return str(value.date())
    return "" if value is None else str(value)
