"""A model as a torch.export or ONNX graph, which is checked against the model before it is kept."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.atomic import staged
from derand_torch.errors import DerandError
from derand_torch.saving.model import Model

Batch = tuple[Tensor, Tensor | None]  # x and key
Graph = Callable[..., Tensor]


class _Positional(nn.Module):
    """Graphs take their inputs by position."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model.module
        self.eval()

    def forward(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        return self.model(x, key=key)


def export_torch(model: Model, path: str | Path, rows: Iterable[Batch] = ()) -> int:
    """Write a .pt2 file. Returns how many rows it was checked on: made-up ones, and `rows`."""
    with staged(path, overwrite=True) as scratch, _quiet():
        with scratch.open("wb") as file:
            torch.export.save(_trace(model), file)
        with scratch.open("rb") as file:
            return _check(model, torch.export.load(file).module(), rows)


def export_onnx(model: Model, path: str | Path, rows: Iterable[Batch] = ()) -> int:
    """Write an ONNX file. Returns how many rows it was checked on: made-up ones, and `rows`."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise DerandError(f"ONNX export needs more packages: pip install {' '.join(missing)}")
    with staged(path, overwrite=True) as scratch, _quiet():
        example, shapes = _example(model)
        with _explained("converted to ONNX"):
            # The optimizer drops x + c and x * c wherever c is close to 0 or 1, which is not exact.
            converted = torch.onnx.export(
                _Positional(model),
                example,
                dynamic_shapes=shapes,
                output_names=["decision"],
                optimize=False,
                verbose=False,
            )
            assert converted is not None
            _tidy(converted.model)
            converted.save(scratch, external_data=False)
            graph = onnx_graph(scratch)
        return _check(model, graph, rows)


def summary(model: Model, path: str | Path, rows: int) -> str:
    inputs = "x and key" if model.needs_key else "x"
    return f"Wrote {path}, which takes {inputs}. It agrees with the model on all {rows:,} rows tried."


def onnx_graph(path: Path) -> Graph:
    """An ONNX file as a function of tensors."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def _example(model: Model) -> tuple[tuple[Tensor, ...], list[dict[int, Any]]]:
    """Arguments to trace with, and which of their axes may vary."""
    example = tuple(column[:3].clone() for column in _arguments(model, probe_rows(model)))
    return example, [{0: torch.export.Dim("rows")}] * len(example)


def _trace(model: Model) -> torch.export.ExportedProgram:
    example, shapes = _example(model)
    with _explained("traced"):
        program = torch.export.export(_Positional(model), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths of the exporting machine
    program.example_inputs = None
    return program


def _tidy(converted: Any) -> None:
    import onnx_ir
    from onnx_ir.passes import common

    common.RemoveUnusedNodesPass()(converted)
    common.ClearMetadataAndDocStringPass()(converted)
    for value in (*converted.graph.inputs, *converted.graph.outputs):
        assert value.shape is not None
        value.shape = onnx_ir.Shape(["rows", *value.shape[1:]])


def _arguments(model: Model, batch: Batch) -> tuple[Tensor, ...]:
    x, key = batch
    return (x, key) if model.needs_key and key is not None else (x,)


def _check(model: Model, graph: Graph, rows: Iterable[Batch]) -> int:
    original = _Positional(model)
    checked = 0
    for batch in chain([probe_rows(model)], rows):
        arguments = _arguments(model, batch)
        expected = original(*arguments)
        for some in (slice(1), slice(7), slice(None)):
            got = graph(*(column[some] for column in arguments))
            # Regression values of a network may differ by float32's rounding, and nothing else may.
            same = torch.isclose(got.double(), expected[some].double(), rtol=1e-6, atol=1e-6)
            if not same.all():
                raise DerandError(
                    f"The exported graph differs from the model on {int((~same).sum()):,} decisions "
                    f"of {same.numel():,}, so it was not written. Serve the saved model itself."
                )
        checked += len(expected)
    return checked


@contextmanager
def _explained(step: str) -> Iterator[None]:
    try:
        yield
    except (DerandError, OSError):
        raise
    except Exception as error:  # exporters and runtimes share no narrower base
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DerandError(
            f"The model could not be {step} ({cause}). Serve the saved model itself."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters report on their own internals, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


_MOST_ROWS = 4096
_MOST_NUMBERS = 2**21


def probe_rows(model: Model) -> tuple[Tensor, Tensor]:
    """Rows and keys of every size that training saw, dense and sparse, so as to reach all members."""
    grid = model.module.members.grid
    row = model.module.members.row
    if row is None:
        raise DerandError(
            "This model takes several inputs or a dict. Call torch.export.export on it yourself."
        )
    random = torch.Generator().manual_seed(0)
    rows = max(16, min(_MOST_ROWS, _MOST_NUMBERS // grid.width))
    x, draws = torch.rand(2, rows, grid.width, generator=random)
    density, size = torch.rand(2, rows, 1, generator=random)
    if row["floating"]:
        x = (2 * x - 1) * grid.largest().cpu() * size.square() * (draws < density)  # with some −0
    else:  # ids are valid up to the largest seen, which is at least half the bound
        x = (x * grid.largest().cpu() / 2).long()
    return x.view(rows, *row["shape"]), torch.randint(-(2**63), 2**63 - 1, (rows,), generator=random)
