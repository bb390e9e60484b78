"""`derand export`: a saved model as a graph that runs without this package."""

import argparse

from derand_torch.app.commands.reading import add_read_flags, read_options
from derand_torch.errors import DerandError
from derand_torch.progress import stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model's folder, such as run/models/varbin")
    parser.add_argument("--onnx", metavar="FILE", help="write an ONNX graph")
    parser.add_argument("--torch", metavar="FILE", help="write a torch.export program (.pt2)")
    parser.add_argument(
        "--check", metavar="FILE", help="raw rows on which the graph must also agree with the model"
    )
    add_read_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.onnx == arguments.torch:
        raise DerandError("Say what to write: --onnx FILE, --torch FILE, or both with different files.")
    with stage("Loading libraries"):
        from derand_torch.atomic import protect
        from derand_torch.export.graphs import export_onnx, export_torch
        from derand_torch.saving.chunks import encoded_chunks
        from derand_torch.saving.save_load import load

    model = load(arguments.model)
    check = arguments.check
    for export, path in ((export_onnx, arguments.onnx), (export_torch, arguments.torch)):
        if path:
            protect(path, arguments.model, *filter(None, [check]))
            chunks = encoded_chunks(model, check, read_options(arguments)) if check else ()
            with stage("Exporting and checking the graph"):
                rows = export(model, path, chunks)
            inputs = "x and key" if model.needs_key else "x"
            print(f"Wrote {path}, which takes {inputs}. It agrees with the model on all {rows:,} rows tried.")
