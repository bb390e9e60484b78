"""A saved model as an MLflow model that takes raw rows."""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from derand_torch.atomic import staged
from derand_torch.encoding.features import Text
from derand_torch.errors import DerandError
from derand_torch.saving.model import Model
from derand_torch.saving.save_load import load

_PACKAGE = Path(__file__).parents[1]
_NEEDS = ("mlflow", "numpy", "pandas", "platformdirs", "pyarrow", "safetensors", "torch")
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

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            return self.model.predict(rows)
        except DerandError as error:  # the server then answers 400 with this message
            raise MlflowException.invalid_parameter_value(str(error)) from None


def log_mlflow_model(client: Any, run_id: str, model_folder: str | Path) -> str:
    """Log a saved model as the run's artifact `model`, and return its URI."""
    with TemporaryDirectory() as scratch:
        save_mlflow_model(model_folder, Path(scratch, "model"), run_id)
        client.log_artifacts(run_id, str(Path(scratch, "model")), "model")
    return f"runs:/{run_id}/model"


def save_mlflow_model(model_folder: str | Path, destination: str | Path, run_id: str | None = None) -> None:
    """Write MLflow's folder directly: its own `save_model` spends seconds on what is known here."""
    import mlflow.models
    import mlflow.pyfunc
    import yaml

    model = load(model_folder)
    described = mlflow.models.Model(artifact_path="model", run_id=run_id, signature=_signature(model))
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
    with ZipFile(folder / "derand_torch.zip", "w", strict_timestamps=False) as archive:
        for file in sorted(_PACKAGE.rglob("*.py")):
            archive.write(file, file.relative_to(_PACKAGE.parent))


def _requirements(model: Model) -> list[str]:
    embeds = model.schema and any(isinstance(feature, Text) for feature in model.schema.features)
    # A local suffix such as +cpu names a build that package indexes do not have.
    pinned = [f"{name}=={version(name).split('+')[0]}" for name in _NEEDS]
    return [*pinned, "rich", "sentence-transformers"] if embeds else pinned


def _signature(model: Model) -> Any:
    """Cells are untyped, since MLflow's own types refuse 3 for 3.0, and the schema checks them anyway."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType, Array

    if model.schema is None or not model.schema.inputs:
        return None
    kinds = {bool: "boolean", int: "long", float: "double"}
    labels = {kinds.get(type(label), "string") for label in model.schema.classes} or {"double"}
    label = ColSpec(labels.pop() if len(labels) == 1 else AnyType()).type
    output = model.module.members.output
    return ModelSignature(
        Schema([ColSpec(AnyType(), name) for name in model.schema.inputs]),
        Schema([ColSpec(Array(label) if output.kind == "binary" and output.width > 1 else label)]),
    )
