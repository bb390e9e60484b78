"""`derand export`: a saved model as files that decide without this package."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from derand_torch.app.commands.reading import add_read_flags, read_options
from derand_torch.errors import DerandError
from derand_torch.progress import stage

_FORMATS = ("lightgbm", "sql", "onnx", "torch")
_FORMAT_OF_FLAG = {"dialect": "sql", "table": "sql", "raw": "onnx"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model's folder, such as run/models/distill")
    parser.add_argument("--lightgbm", metavar="FILE", help="write a distilled forest as a LightGBM model")
    parser.add_argument("--sql", metavar="FILE", help="write a distilled model as one SELECT")
    parser.add_argument("--dialect", metavar="NAME", help="of the SQL: duckdb, spark or postgres")
    parser.add_argument("--table", metavar="NAME", help="the table that the SQL reads")
    parser.add_argument("--onnx", metavar="FILE", help="write an ONNX graph")
    parser.add_argument(
        "--raw", action="store_true", help="give the ONNX graph of a distilled model raw columns as inputs"
    )
    parser.add_argument("--torch", metavar="FILE", help="write a torch.export program (.pt2)")
    parser.add_argument(
        "--check", metavar="FILE", help="raw rows on which each file must also agree with the model"
    )
    add_read_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    paths = _paths(arguments)
    with stage("Loading libraries"):
        from derand_torch.atomic import protect
        from derand_torch.export import formats, graphs
        from derand_torch.saving.chunks import encoded_chunks
        from derand_torch.saving.save_load import load

    model = load(arguments.model)
    check = arguments.check
    options = read_options(arguments)
    for path in paths.values():
        protect(path, arguments.model, *filter(None, [check]))

    writers: dict[str, Any] = {
        "--lightgbm": formats.lightgbm_artifact,
        "--sql": partial(formats.sql_artifact, dialect=arguments.dialect, table=arguments.table),
        "--onnx --raw": formats.raw_onnx_artifact,
    }
    # All of these pass their checks before the first is written.
    exports = {}
    for flag in (flag for flag in paths if flag in writers):
        formats.require_replaceable(paths[flag])
        frames = model.schema.read(check, options) if check and model.schema else None
        with stage(f"Exporting and checking {flag}"):
            exports[flag] = formats.Export.of(model, flag, writers[flag], frames)
    for flag, export in (("--onnx", graphs.export_onnx), ("--torch", graphs.export_torch)):
        if flag in paths:
            with stage("Exporting and checking the graph"):
                rows = export(model, paths[flag], encoded_chunks(model, check, options) if check else ())
            print(graphs.summary(model, paths[flag], rows))
    for flag, checked in exports.items():
        print(checked.write(paths[flag]))


def _paths(arguments: argparse.Namespace) -> dict[str, str]:
    """The file to write, by the flags that ask for it."""
    given = vars(arguments)
    for flag, format in _FORMAT_OF_FLAG.items():
        if given[flag] and not given[format]:
            raise DerandError(f"--{flag} belongs to --{format}. Add --{format} FILE, or leave it out.")
    paths = {f"--{format}": given[format] for format in _FORMATS if given[format]}
    if not paths:
        raise DerandError("Say what to write: --lightgbm FILE, --sql FILE, --onnx FILE or --torch FILE.")
    if len({Path(path).expanduser().resolve() for path in paths.values()}) < len(paths):
        raise DerandError("Two formats would be written to one file. Give each a file of its own.")
    if arguments.raw:
        paths["--onnx --raw"] = paths.pop("--onnx")
    return paths
