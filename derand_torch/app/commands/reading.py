"""The flags that say how to read a file, for the commands that take one."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from derand_torch.tables.options import ReadOptions


def add_read_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("reading the file", "Each is detected unless it is given.")
    flags.add_argument("--separator", help="one character, or tab, comma, semicolon or space")
    flags.add_argument("--decimal", metavar="MARK", help="point or comma")
    flags.add_argument("--encoding", help="such as cp1252")
    flags.add_argument("--header-row", type=int, help="the row of column names, from 1; 0 for none")
    flags.add_argument(
        "--sheet", type=lambda text: int(text) if text.isdigit() else text, help="name or number"
    )
    flags.add_argument(
        "--day-first",
        nargs="?",
        const="true",
        choices=["true", "false"],
        help="whether 01/02/2024 is in February",
    )


def add_keep_flag(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--keep", metavar="COLUMNS", action="append", default=[], help=help)


def kept_columns(arguments: argparse.Namespace) -> list[str]:
    from derand_torch.tables.text import column_names

    return column_names(",".join(arguments.keep))


def read_options(arguments: argparse.Namespace) -> "ReadOptions":
    from derand_torch.tables.options import ReadOptions

    given = {
        name: getattr(arguments, name) for name in ("separator", "decimal", "encoding", "header_row", "sheet")
    }
    return ReadOptions(**given, day_first=arguments.day_first and arguments.day_first == "true")
