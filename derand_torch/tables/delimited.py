"""Delimited text as rows of text cells."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee
from pathlib import Path

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.formats import open_bytes
from derand_torch.tables.header import HEAD_ROWS, HEADER_ROWS, Row, filled, names_found
from derand_torch.tables.options import ReadOptions, option

CELL_CHARACTERS = 2**24
_SEPARATORS = "\t;,|"
_BLOCK = 2**20
_OTHER_FORMAT = "If it is no text file, save it as CSV, Parquet or xlsx."


def text_rows(
    path: Path, options: ReadOptions, expected: Sequence[str], as_typed: bool = False
) -> tuple[Iterator[Row], str]:
    """The rows of a delimited file, and its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
    lines = _lines(path, options.encoding or _encoding(path))
    titles = max((options.header_row or 0) - 1, 0)
    head = list(islice(lines, titles + HEAD_ROWS))
    separator = options.separator or _likeliest_separator(head[titles:], expected)
    # A space that follows the separator in every line is no part of a cell.
    spaced = separator == " " or all(f"{separator} " in line for line in head if separator in line)
    return _split(path, chain(head, lines), separator, keep_spaces=as_typed and not spaced), separator


def _encoding(path: Path) -> str:
    from bs4 import UnicodeDammit

    with open_bytes(path) as file:
        first = file.read(_BLOCK) + file.readline()
        # Any block may hold the first accent. Whole lines, padded to whole UTF-32 units, cut no character.
        blocks = chain([first], iter(lambda: file.read(_BLOCK) + file.readline(), b""))
        sample = next((block for block in blocks if not block.isascii()), first or b"\n")
    sample += bytes(-len(sample) % 4)
    # Which of the Unicode encodings to try, as JSON tells them apart even without a byte-order mark.
    encoding = str(
        UnicodeDammit(sample, user_encodings=[json.detect_encoding(first), "cp1252"]).original_encoding
    )
    if encoding != "utf-8":
        message = f"{path} is read as {encoding} text. If that is wrong, set {option('encoding')}."
        warnings.warn(message, DerandWarning, stacklevel=2)
    return encoding


def _lines(path: Path, encoding: str) -> Iterator[str]:
    done = 0
    with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
        try:
            # In blocks of whole lines, since reading a compressed file by the line is slow.
            while block := file.read(_BLOCK) + file.readline():
                # A byte-order mark, and the end-of-file mark of old Windows programs.
                lines = io.StringIO(block.lstrip("\ufeff").rstrip("\x1a"), newline="").readlines()
                if "\0" in block:
                    number = next(number for number, line in enumerate(lines, done + 1) if "\0" in line)
                    raise DerandError(
                        f"Line {number} of {path} holds a NUL character. Remove it. If the file is UTF-16, "
                        f"set {option('encoding')} to utf-16-le or utf-16-be. {_OTHER_FORMAT}"
                    )
                done += len(lines)
                yield from lines
        except UnicodeError as error:
            raise DerandError(
                f"{path} is not {encoding} text. Set {option('encoding')}. {_OTHER_FORMAT}"
            ) from error


def _split(path: Path, lines: Iterator[str], separator: str, keep_spaces: bool) -> Iterator[Row]:
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    parsed, raw = tee(watched())
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True)
    line = 0
    doubtful = 0
    try:
        for row in reader:
            if ended:  # only an open quote makes the parser look past the last line for the end of a row
                raise DerandError(f"Line {line + 1} of {path} opens a quote that never closes. Close it.")
            first = next(raw)
            if reader.line_num > line + 1:
                spanned = [first, *islice(raw, reader.line_num - line - 1)]
                if all(text.count(separator) >= len(row) - 1 for text in spanned if text.strip()):
                    if separator == "\t" or not _is_well_quoted(spanned, separator):
                        raise DerandError(_swallowed(path, line + 1))
                    doubtful = doubtful or (line + 1 if len(row) > 2 else 0)
            line = reader.line_num
            if keep_spaces and any(row) and " " in first and '"' not in first:
                row = first.rstrip("\r\n").split(separator)
            yield row
    except csv.Error as error:
        raise DerandError(
            f"Line {line + 1} of {path} starts a cell of over {CELL_CHARACTERS:,} characters. "
            "Shorten it, or close its quote."
        ) from error
    if doubtful:
        warnings.warn(_swallowed(path, doubtful), DerandWarning, stacklevel=2)


def _swallowed(path: Path, line: int) -> str:
    return (
        f"Line {line} of {path} opens a quote that takes in the next line, which looks like a row. "
        "If it is one, remove the quote."
    )


def _is_well_quoted(lines: list[str], separator: str) -> bool:
    try:
        tight = (line.replace(f" {separator}", separator) for line in lines)
        return bool(list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True)))
    except csv.Error:
        return False


def _likeliest_separator(head: list[str], expected: Sequence[str]) -> str:
    # Cells hold spaces too, so those count only where no other mark parts the first line, and all are alike.
    lines = [line for line in head if line.strip()]
    words = {len(re.findall(r'"[^"]*"|[^ ]+', line.strip())) for line in lines}
    is_spaced = len(words) == 1 and words.pop() > 2 and not re.search(f"[{_SEPARATORS}]", lines[0])
    return max(_SEPARATORS + " " * is_spaced, key=lambda mark: _fit(head, mark, expected))


def _fit(head: list[str], separator: str, expected: Sequence[str]) -> tuple[int, int]:
    """How well a separator explains the first lines: by the names it finds, then by rows of one width."""
    try:
        rows = [row for row in csv.reader(head, delimiter=separator, skipinitialspace=True) if filled(row)]
    except csv.Error:  # a cell that is too long, which `_split` reports
        rows = []
    if not rows:
        return 0, 0
    width, count = Counter(map(len, rows)).most_common(1)[0]
    return max(names_found(rows[:HEADER_ROWS], expected)), count if width > 1 else 0
