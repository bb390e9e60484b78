"""`derand predict`: one decision for each row of a file, in constant memory."""

import argparse
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from derand_torch.app.commands.reading import add_keep_flag, add_read_flags, kept_columns, read_options
from derand_torch.progress import is_watched, stage

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model's folder, such as run/models/varbin")
    parser.add_argument("file", metavar="FILE", help="raw rows: CSV, TSV, Parquet or xlsx")
    parser.add_argument(
        "--out", metavar="FILE", help="a .csv, .tsv, .json, .parquet or .xlsx file; by default CSV is printed"
    )
    add_keep_flag(parser, "copy these input columns as they were typed, such as id,branch")
    parser.add_argument("--score", action="store_true", help="add the estimate that the label is positive")
    parser.add_argument(
        "--reasons",
        metavar="N",
        type=int,
        default=0,
        help="add the N columns that most pushed each row to its decision",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add the deciding member and cluster, and the ensemble's probability",
    )
    add_read_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    with stage("Loading libraries"):
        from derand_torch.atomic import protect
        from derand_torch.saving.chunks import encoded_chunks, typed_chunks
        from derand_torch.saving.model import beside
        from derand_torch.saving.save_load import load
        from derand_torch.tables.writing import write_csv, write_table

    if arguments.out:
        protect(arguments.out, arguments.file, arguments.model)
    model = load(arguments.model)
    options = read_options(arguments)
    keep = kept_columns(arguments)
    chunks = encoded_chunks(model, arguments.file, options, kept=keep)
    tables = (model.table(x, key, arguments.explain, arguments.score, arguments.reasons) for x, key in chunks)
    if keep:
        kept = typed_chunks(model, arguments.file, options, keep)
        tables = (beside(own, table) for table, own in zip(tables, kept, strict=True))
    # A bar would tear the rows apart where both go to the terminal.
    shown = (
        _with_progress(tables, arguments.file)
        if is_watched() and (arguments.out or not sys.stdout.isatty())
        else tables
    )
    if arguments.out:
        write_table(shown, arguments.out, kept=len(keep))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # the system's own encoding may lack a label's letters
        write_csv(shown, sys.stdout)


def _with_progress(tables: Iterator["pd.DataFrame"], file: str) -> Iterator["pd.DataFrame"]:
    from derand_torch.tables.reader import count_rows

    with stage("Counting the rows"):
        rows = count_rows(file)
    with stage("Deciding rows", rows) as advance:
        for table in tables:
            yield table
            advance(len(table))
