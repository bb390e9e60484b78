"""Where a table starts among rows of text, and what its columns are called."""

from collections.abc import Sequence
from pathlib import Path

from derand_torch.errors import DerandError
from derand_torch.tables.options import option
from derand_torch.tables.text import fold_name, no_column, tidy

HEAD_ROWS = 200  # a file's form is judged by these
HEADER_ROWS = 50  # the header is among so many rows that are not blank
IF_NO_HEADER = (
    "If the file has no header, set dataset.header_row=0 (--header-row 0 for predict and audit), "
    "which names the columns 1, 2, ... For a model that was trained with names, add the header instead."
)
Row = list[str]


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def numbered(width: int) -> Row:
    """The names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def is_numbered(names: Sequence[str]) -> bool:
    return bool(names) and list(names) == numbered(len(names))


def names_found(rows: list[Row], expected: Sequence[str]) -> list[int]:
    """How many of the expected names each row holds."""
    names = set(map(fold_name, expected))
    if not names:
        return [0] * len(rows)
    # Data rows are mostly numbers, and folding every one of them would be slow on wide tables.
    has_numbers = any(name[:1].isdigit() for name in names)
    return [
        len(names & {fold_name(cell) for cell in row if has_numbers or not cell[:1].isdigit()})
        for row in rows
    ]


def find_header(
    path: Path, head: list[Row], stated: int | None, expected: Sequence[str], headerless: Sequence[str]
) -> tuple[Row, int]:
    """The columns' names, and the number of rows above the data."""
    if stated:
        if stated > len(head) or not filled(head[stated - 1]):
            raise DerandError(
                f"Row {stated} of {path} is empty, so it is no header. Correct {option('header_row')}."
            )
        return head[stated - 1], stated
    first = next(filter(filled, head))
    as_trained = len(first) == len(headerless)
    if stated == 0 or (as_trained and is_numbered(headerless) and sorted(first) != sorted(headerless)):
        return list(headerless) if as_trained else numbered(len(first)), 0
    index = _likeliest_header(head, expected or headerless)
    header = head[index]
    if len(header) == len(headerless) and not any(names_found([header], headerless)):
        return list(headerless), index
    _check_header(path, head[: index + 1], expected)
    return header, index + 1


def _likeliest_header(head: list[Row], expected: Sequence[str]) -> int:
    """The first row that holds the most expected names and is as full as the table below it."""
    candidates = [index for index, row in enumerate(head) if filled(row)][:HEADER_ROWS]
    width = max(filled(head[index]) for index in candidates)
    found = names_found(head[: candidates[-1] + 1], expected)

    def is_full(row: Row) -> bool:
        unnamed_index = not row[0].strip()
        return filled(row) + unnamed_index >= 0.8 * width and filled(row) >= min(width, 2)

    return max(candidates, key=lambda index: (found[index], is_full(head[index])))


def _check_header(path: Path, rows: list[Row], expected: Sequence[str]) -> None:
    *above, header = rows
    names = unique_names(header)
    if expected and not any(names_found([names], expected)):
        one_column = f" If its cells are not told apart, set {option('separator')}." * (len(header) == 1)
        raise DerandError(
            f"{no_column(expected, names)}{one_column} The header is looked for in the first {HEADER_ROWS} "
            f"rows; if it is lower, set {option('header_row')}. {IF_NO_HEADER}"
        )
    # Columns are asked for by their numbers, and a row of data happens to hold one of these.
    by_chance = bool(expected) and set(expected) <= set(numbered(len(names))) and not _counts_up(names)
    if by_chance or any(filled(row) >= max(filled(header), 3) for row in above):
        doubt = "it may be a row of data" if by_chance else "rows of data stand above it"
        raise DerandError(
            f"Row {len(rows)} of {path} looks like the header, but {doubt}. "
            f"If it is the header, set {option('header_row')} to {len(rows)}. {IF_NO_HEADER}"
        )


def _counts_up(names: Row) -> bool:
    """Whether these are the numbers that a program gives to columns, bar a few that have names."""
    numbers = [int(name) for name in names if name.isdecimal()]
    return 2 * len(numbers) > len(names) and numbers == sorted(numbers)


def unique_names(header: Sequence[str]) -> Row:
    """Unnamed and repeated columns are named as pandas names them.

    >>> unique_names(["a", "", "a"])
    ['a', 'Unnamed: 1', 'a.1']
    """
    given = [tidy(text) or f"Unnamed: {index}" for index, text in enumerate(header)]
    taken = set(given)
    names: dict[str, None] = {}
    for original in given:
        name = original
        copy = 0
        while name in names or (copy and name in taken):
            copy += 1
            name = f"{original}.{copy}"
        names[name] = None
    return list(names)
