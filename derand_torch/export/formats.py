"""A model in another runtime's format. Each file is checked against the model before it is written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from derand_torch.atomic import is_stream, require_writable, staged
from derand_torch.errors import DerandError
from derand_torch.export import checking, graphs
from derand_torch.export.artifact import MARK, Artifact
from derand_torch.export.lightgbm_file import lightgbm_artifact
from derand_torch.export.raw_model import RawModel, raw_model
from derand_torch.export.sql_query import sql_artifact
from derand_torch.saving.model import Model
from derand_torch.saving.save_load import as_model

_START_BYTES = 64


def export_lightgbm(model: Any, path: str | Path, *, check: Any = None) -> str:
    """Write a distilled forest as a LightGBM model file. Returns its input contract, and how it was checked.

    Args:
        model: A fitted `Classifier` or a loaded model.
        check: Raw rows on which the file must also agree with the model.
    """
    return _export(model, path, "--lightgbm", lightgbm_artifact, check)


def export_sql(model: Any, path: str | Path, *, dialect: str, table: str, check: Any = None) -> str:
    """Write a distilled model as one SELECT. Returns its input contract, and how it was checked.

    Args:
        model: A fitted `Classifier` or a loaded model.
        dialect: "duckdb", "spark" or "postgres".
        table: The table that the query reads, such as `applicants` or `loans.applicants`.
        check: Raw rows on which the query must also agree with the model.
    """
    return _export(model, path, "--sql", lambda raw: sql_artifact(raw, dialect, table), check)


def export_onnx(model: Any, path: str | Path, *, raw: bool = False, check: Any = None) -> str:
    """Write an ONNX graph. Returns its input contract, and how it was checked.

    Args:
        model: A fitted `Classifier`, a loaded model, or one of `Derandomize`'s.
        raw: Whether the graph takes raw columns, which needs a distilled model. Else it takes encoded rows.
        check: Raw rows on which the graph must also agree with the model.
    """
    if raw:
        return _export(model, path, "--onnx --raw", raw_onnx_artifact, check)
    model = as_model(model)
    rows = graphs.export_onnx(model, path, [] if check is None else [model.encode(check)])
    return graphs.summary(model, path, rows)


def require_replaceable(path: str | Path) -> None:
    """Refuse a place that cannot be written, or that holds anything but an earlier export."""
    path = Path(path).expanduser()
    if path.is_dir() or is_stream(path):
        raise DerandError(f"{path} is a folder, a device or a pipe. Give the name of a file to write.")
    require_writable(path)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start and MARK.encode() not in start:
            raise DerandError(
                f"{path} exists, and is no export over raw columns. Remove it, or choose another name."
            )


def raw_onnx_artifact(raw: RawModel) -> Artifact:
    if not find_spec("onnx"):
        raise DerandError("ONNX export needs more packages: pip install onnx onnxruntime")
    from derand_torch.export.onnx_graph import onnx_artifact

    return onnx_artifact(raw)


@dataclass(frozen=True)
class Export:
    """A file over raw columns that has passed its check, on `rows` rows, and has yet to be written."""

    artifact: Artifact
    rows: int

    @staticmethod
    def of(
        model: Model, flag: str, writer: Callable[[RawModel], Artifact], frames: Iterable[pd.DataFrame] | None
    ) -> "Export":
        raw = raw_model(model, flag)
        artifact = writer(raw)
        if find_spec(artifact.package):
            return Export(artifact, checking.check(model, raw, artifact, frames or ()))
        if frames is not None:
            raise DerandError(
                f"Checking {flag} on your rows needs its runtime: pip install {artifact.package}"
            )
        return Export(artifact, 0)

    def write(self, path: str | Path) -> str:
        artifact = self.artifact
        with staged(path, overwrite=True) as scratch:
            scratch.write_bytes(artifact.content)
        checked = f"In {artifact.runtime} it agrees with the model on all {self.rows:,} rows tried."
        unchecked = f"It was not checked, since that needs its runtime: pip install {artifact.package}"
        return f"Wrote {path}. {checked if self.rows else unchecked}\n{artifact.contract}"


def _export(
    model: Any, path: str | Path, flag: str, writer: Callable[[RawModel], Artifact], rows: Any
) -> str:
    model = as_model(model)
    require_replaceable(path)
    frames = None if rows is None or model.schema is None else [model.schema.named(rows)]
    return Export.of(model, flag, writer, frames).write(path)
