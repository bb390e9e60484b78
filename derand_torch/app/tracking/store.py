"""Where the MLflow store is, and how it is reached. Its libraries are slow, so they load on first use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from derand_torch.errors import DerandError
from derand_torch.progress import stage

if TYPE_CHECKING:
    from mlflow import MlflowClient

STORE = Path("mlruns")


def tracking_uri(shown: bool = False) -> str:
    """`MLFLOW_TRACKING_URI`, or SQLite under the working directory. To be `shown`, it drops any password."""
    from sqlalchemy import URL  # it escapes a folder's name just as it will read it

    local = URL.create("sqlite", database=str((STORE / "mlflow.db").resolve()))
    uri = os.environ.get("MLFLOW_TRACKING_URI") or local.render_as_string()
    return re.sub(r"//[^/@]+@", "//", uri) if shown else uri


def is_server() -> bool:
    return tracking_uri().startswith(("http:", "https:"))


def require_store() -> None:
    """For those who only read: connecting would create an empty database, and show nothing."""
    if (file := database()) and not file.is_file():
        raise DerandError(
            f"There is no MLflow store at {file}. "
            "Run `derand train` first, or go to the folder where you did."
        )


def database() -> Path | None:
    """The store's file, if it is SQLite."""
    from sqlalchemy import make_url

    uri = tracking_uri()
    return Path(make_url(uri).database or "") if uri.startswith("sqlite") else None


@contextmanager
def reaching(consequence: str) -> Iterator[None]:
    """Turn a failure of the store into one line."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, OSError) as error:
        cause = " ".join(str(error).split())[:200]
        raise DerandError(
            f"The MLflow store at {tracking_uri(shown=True)} failed ({cause}). {consequence}"
        ) from error


@stage("Opening MLflow")
def connect() -> "MlflowClient":
    from mlflow import MlflowClient

    # By default MLflow waits minutes for a dead server.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    if (file := database()) is None:
        return MlflowClient(tracking_uri())
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):  # two processes that create the database at once both crash
        return MlflowClient(tracking_uri())
