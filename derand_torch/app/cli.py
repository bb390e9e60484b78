"""The `derand` command. It imports a command's libraries only once that command runs."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from derand_torch import __version__
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.progress import stage, tell

FLAGGED = 3  # the exit status under fail_on; 1 and 2 are mistakes in the files and in the flags
COMMANDS = {
    "train": "train, derandomize and track a model; takes Hydra overrides",
    "predict": "decide on the rows of a file",
    "audit": "certify a model or logged decisions, and search for subgroups that are treated badly",
    "export": "write a model as a LightGBM file, a SQL query, or an ONNX or torch.export graph",
    "compare": "tabulate and plot tracked runs",
    "ui": "open the MLflow dashboard",
}


class Terminated(BaseException):
    """SIGTERM, raised as Ctrl-C is, so that a command tidies up and says that it did not finish."""


def collect_less_garbage() -> None:
    """The libraries load a million objects. Walking those again and again makes a start and an exit slow."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    collect_less_garbage()
    argv = list(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack letters of the user's names
    with warnings.catch_warnings(), _hearing_sigterm():
        if not sys.warnoptions:
            warnings.showwarning = _show_ours
        try:
            return _dispatch(argv) or 0
        except BrokenPipeError:  # the reader of the output, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (DerandError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130
        except Terminated:
            print("Stopped by SIGTERM before finishing. Run the same command again.", file=sys.stderr)
            return 143


@contextmanager
def _hearing_sigterm() -> Iterator[None]:
    def stop(*details: Any) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():  # no other may handle signals
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _dispatch(argv: list[str]) -> int | None:
    parser = argparse.ArgumentParser(
        prog="derand", description="Deterministic models under rate constraints."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()
    }
    name = argv[0] if argv else "--help"
    if name.startswith("-"):
        parser.parse_args([name])
    if name not in COMMANDS:
        raise DerandError(f"There is no command {name!r}. {nearest(name, COMMANDS)}")
    with stage("Loading libraries"):
        command = import_module(f"derand_torch.app.commands.{name}")
    if name == "train":  # Hydra reads these arguments
        return command.run(argv[1:])
    command.add_arguments(parsers[name])
    return command.run(parsers[name].parse_intermixed_args(argv[1:]))


def _show_ours(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
    """Libraries' warnings are for developers, who get them with PYTHONWARNINGS=default."""
    if issubclass(category, DerandWarning):
        tell(f"Warning: {message}")
