"""A saved model as an MLflow model that takes raw rows."""

import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from derand_torch.atomic import staged
from derand_torch.encoding.features import Text
from derand_torch.errors import DerandError
from derand_torch.saving.model import Model
from derand_torch.saving.save_load import load
from derand_torch.tables.reader import read_table
from derand_torch.tables.text import column_names, fold_name

_PACKAGE = Path(__file__).parents[1]
_NEEDS = ("mlflow", "numpy", "pandas", "platformdirs", "pyarrow", "safetensors", "torch")
_PARAMS = {"keep": ("string", ""), "score": ("boolean", False), "reasons": ("long", 0)}  # type and default
_ID = "id"
_LOADER_NAME = "derand_torch_loader"
# The model brings the package's code along, for environments in which it is not installed.
_LOADER = """\
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("derand_torch.zip")))

from derand_torch.export.mlflow_model import Served as _load_pyfunc
"""


class Served:
    """What MLflow calls: raw rows in, and the user's labels out."""

    def __init__(self, path: str) -> None:
        self.model = load(path)
        _accept_csv()

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        """With any of `_PARAMS` set, the answer is the table that `derand predict` writes."""
        asked = {name: value for name, value in (params or {}).items() if name in _PARAMS and value}
        with _as_bad_request():
            if not asked:
                return self.model.predict(rows)
            keep = column_names(asked.pop("keep", ""))
            if absent := [name for name in keep if name not in rows]:
                raise DerandError(
                    f"The column {absent[0]!r} cannot be kept: the request lacks it, or MLflow dropped it "
                    f"because the model's signature does. Send it under the name {_ID!r}."
                )
            table = self.model.decide(rows, keep=keep, **asked)
            return table.astype(object).where(table.notna(), None)  # JSON has no NaN


def _accept_csv() -> None:
    """MLflow's server parses CSV by the signature's types, and fails on untyped columns such as ours.

    With no signature it would guess, and read the code 01 as 1. So for such columns we hand it a parser
    that leaves the cells as text, which the model's schema reads as it does a file's.
    """
    from mlflow.pyfunc import scoring_server
    from mlflow.types.schema import AnyType

    parse_typed = scoring_server.parse_csv_input
    if parse_typed.__module__ == __name__:
        return

    def parse(csv_input: Any, schema: Any = None) -> Any:
        if schema is None or not all(isinstance(column.type, AnyType) for column in schema.inputs):
            return parse_typed(csv_input, schema)
        with _as_bad_request(), TemporaryDirectory() as scratch:
            file = Path(scratch, "request.csv")
            file.write_bytes(csv_input.read().encode())
            return read_table(file, expected=schema.required_input_names())

    scoring_server.parse_csv_input = parse


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """The server then answers 400 with our message."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except DerandError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None


def log_mlflow_model(client: Any, run_id: str, model_folder: str | Path, unread: Sequence[str] = ()) -> str:
    """Log a saved model as the run's model, and return its id. Its URI is runs:/RUN_ID/model."""
    from mlflow.entities import LoggedModelOutput

    run = client.get_run(run_id)
    model_id = client.create_logged_model(
        run.info.experiment_id, "model", source_run_id=run_id, params=run.data.params
    ).model_id
    status = "FAILED"
    try:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            save_mlflow_model(model_folder, folder, run_id, model_id, unread)
            client.log_model_artifacts(model_id, str(folder))
            client.log_artifacts(run_id, str(folder), "model")  # the registry looks for runs:/ URIs here
        client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
        status = "READY"
    finally:
        client.finalize_logged_model(model_id, status)
    return model_id


def save_mlflow_model(
    model_folder: str | Path,
    destination: str | Path,
    run_id: str | None = None,
    model_id: str | None = None,
    unread: Sequence[str] = (),
) -> None:
    """Write MLflow's folder directly: its own `save_model` spends seconds on what is known here.

    MLflow drops the columns that a signature lacks. So that a request can `keep` its ids, the signature
    has the `unread` columns of the training table, and one named `id`, as optional inputs.
    """
    import mlflow.models
    import mlflow.pyfunc
    import yaml

    model = load(model_folder)
    described = mlflow.models.Model(
        artifact_path="model", run_id=run_id, model_id=model_id, signature=_signature(model, unread)
    )
    mlflow.pyfunc.add_to_model(
        described,
        _LOADER_NAME,
        data="data",
        code="code",
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    python = platform.python_version()
    requirements = _requirements(model)
    environments = {
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "name": "derand",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": requirements}],
        },
    }
    with staged(destination) as folder:
        shutil.copytree(model_folder, folder / "data")
        described.save(folder / "MLmodel")
        (folder / "requirements.txt").write_text("\n".join([*requirements, ""]))
        for name, environment in environments.items():
            (folder / name).write_text(yaml.safe_dump(environment))
        _add_code(folder / "code")


def _add_code(folder: Path) -> None:
    folder.mkdir()
    (folder / f"{_LOADER_NAME}.py").write_text(_LOADER)
    (folder / "derand_torch.zip").write_bytes(_zipped_code())


@cache
def _zipped_code() -> bytes:
    buffer = BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(_PACKAGE.rglob("*.py")):
            archive.write(file, file.relative_to(_PACKAGE.parent))
    return buffer.getvalue()


def _requirements(model: Model) -> list[str]:
    embeds = model.schema and any(isinstance(feature, Text) for feature in model.schema.features)
    # A local suffix such as +cpu names a build that package indexes do not have.
    pinned = [f"{name}=={version(name).split('+')[0]}" for name in _NEEDS]
    return [*pinned, "sentence-transformers"] if embeds else pinned


def _signature(model: Model, unread: Sequence[str]) -> Any:
    """Cells are untyped, since MLflow's own types refuse 3 for 3.0, and the schema checks them anyway."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType, Array

    if model.schema is None or not model.schema.inputs:
        return None
    kinds = {bool: "boolean", int: "long", float: "double"}
    labels = {kinds.get(type(label), "string") for label in model.schema.classes} or {"double"}
    label = ColSpec(labels.pop() if len(labels) == 1 else AnyType()).type
    output = model.module.members.output
    needed = model.schema.inputs
    optional = [
        name for name in dict.fromkeys([*unread, _ID]) if fold_name(name) not in map(fold_name, needed)
    ]
    return ModelSignature(
        Schema([ColSpec(AnyType(), name, required=name in needed) for name in [*needed, *optional]]),
        Schema([ColSpec(Array(label) if output.kind == "binary" and output.width > 1 else label)]),
        ParamSchema([ParamSpec(name, *spec) for name, spec in _PARAMS.items()]),
    )
