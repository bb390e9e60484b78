"""Where the MLflow store is."""

import os
import re
from pathlib import Path

STORE = Path("mlruns")


def tracking_uri(shown: bool = False) -> str:
    """`MLFLOW_TRACKING_URI`, or SQLite under the working directory. To be `shown`, it drops any password."""
    from sqlalchemy import URL  # it escapes a folder's name just as it will read it

    local = URL.create("sqlite", database=str((STORE / "mlflow.db").resolve()))
    uri = os.environ.get("MLFLOW_TRACKING_URI") or local.render_as_string()
    return re.sub(r"//[^/@]+@", "//", uri) if shown else uri


def database() -> Path | None:
    """The store's file, if it is SQLite."""
    from sqlalchemy import make_url

    uri = tracking_uri()
    return Path(make_url(uri).database or "") if uri.startswith("sqlite") else None
