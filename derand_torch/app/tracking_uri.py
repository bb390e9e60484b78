"""Where the MLflow store is."""

import os
import re
from pathlib import Path

STORE = Path("mlruns")


def tracking_uri(shown: bool = False) -> str:
    """`MLFLOW_TRACKING_URI`, or SQLite under the working directory. To be `shown`, it drops any password."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{(STORE / 'mlflow.db').resolve()}"
    return re.sub(r"//[^/@]+@", "//", uri) if shown else uri
