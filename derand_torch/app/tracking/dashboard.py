"""Makes MLflow's dashboard open on a table of results. Left alone, it opens on a page about LLM traces."""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from derand_torch.app.tracking.store import STORE, database, is_server, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
_VIEW = "derand"
_SAVED_VIEW = "mlflow.sharedViewState."
_FIRST = ("test/objective", "test/violation")
_METRICS = (*_FIRST, "train/violation")
_MORE = ("test/drift", "test/orderliness")  # not for sweeps: columns are sorted, and these would come first


def _view(
    name: str, metrics: Sequence[str], settings: Sequence[str], search: str = "", created_at: int = 0
) -> str:
    """A view as the dashboard saves one. It adds a chart for each other metric, after these."""
    section = {"uuid": "results", "name": "Results", "display": True, "isReordered": True}
    objective, violation = ({"key": key, "type": "METRIC"} for key in _FIRST)
    scatter: dict[str, Any] = {"uuid": "trade-off", "type": "SCATTER", "xaxis": violation, "yaxis": objective}
    bars = [{"uuid": key, "type": "BAR", "metricKey": key} for key in _FIRST]
    charts = [dict(chart, metricSectionId="results", deleted=False) for chart in (scatter, *bars)]
    state = {
        "searchFilter": search,
        "selectedColumns": [
            *(f"metrics.`{key}`" for key in metrics),
            *(f"params.`{key}`" for key in settings),
        ],
        "compareRunSections": [section],
        "compareRunCharts": charts,
        "isAccordionReordered": True,  # or the sections would be sorted by name
    }
    return json.dumps({"name": name, "createdAt": created_at, "state": json.dumps(state)})


VIEW_TAG = _SAVED_VIEW + _VIEW
EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    VIEW_TAG: _view("Results", _METRICS + _MORE, ["strategy", "seed"]),
}


def results_page(experiment_id: str, view: str = _VIEW) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={view}"


def save_sweep_page(client: "MlflowClient", experiment_id: str, sweep: str, settings: Sequence[str]) -> str:
    """Save a view of one sweep, and return its page. A filter in the link would void the view's columns."""
    key = re.sub(r"\W", "-", f"sweep-{sweep}", flags=re.ASCII)
    search = f"tags.sweep = '{sweep}'"
    view = _view(f"Sweep {sweep}", _METRICS, [*settings, "seed"], search, int(time.time() * 1000))
    client.set_experiment_tag(experiment_id, _SAVED_VIEW + key, view)
    return results_page(experiment_id, key)


def serving(port: int) -> FileLock:
    """The lock that `derand ui` holds while it serves this store. The system drops it even after a kill."""
    return FileLock(_locks() / f".ui-{port}.lock", blocking=False)


def where_served() -> tuple[str, bool]:
    """The address of this store's dashboard, and whether that is running."""
    if is_server():
        return tracking_uri(shown=True).rstrip("/"), True
    for lock in sorted(_locks().glob(".ui-*.lock")):
        port = int(lock.stem.removeprefix(".ui-"))
        try:
            with serving(port):
                pass
        except Timeout:
            return f"http://{HOST}:{port}", True
    return f"http://{HOST}:{DEFAULT_PORT}", False


def _locks() -> Path:
    return file.parent if (file := database()) else STORE
