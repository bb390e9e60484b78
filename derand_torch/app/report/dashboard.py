"""Makes MLflow's dashboard open on a table of results. Left alone, it opens on a page about LLM traces."""

import json
from urllib.parse import quote

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
_VIEW = "derand"
_COLUMNS = [
    *(f"metrics.`test/{name}`" for name in ("objective", "violation", "drift", "orderliness")),
    *(f"params.`{name}`" for name in ("strategy", "seed")),
    "metrics.`train/violation`",
]
VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    VIEW_TAG: json.dumps(
        {"name": "Results", "createdAt": 0, "state": json.dumps({"selectedColumns": _COLUMNS})}
    ),
}


def results_page(experiment_id: str, sweep: str | None = None) -> str:
    page = f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return page if sweep is None else f"{page}&searchFilter={quote(f'tags.sweep = {sweep!r}')}"
