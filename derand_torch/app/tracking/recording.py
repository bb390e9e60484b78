"""Records runs in MLflow."""

import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from derand_torch.app.run.outcome import Outcome
from derand_torch.app.run.setup import Setup
from derand_torch.app.tracking.dashboard import EXPERIMENT_TAGS
from derand_torch.app.tracking.store import STORE, connect, reaching
from derand_torch.errors import DerandError
from derand_torch.export.mlflow_model import log_mlflow_model
from derand_torch.progress import stage
from derand_torch.saving.networks import needs_own_code

_LONGEST_TEXT = 5000  # MLflow refuses longer params and tags


class Run:
    """One MLflow run. It ends FINISHED only if the block that it guards ends without an exception."""

    def __init__(self, setup: Setup, strategy: str, sweep: str | None) -> None:
        config = setup.config
        dataset = setup.dataset.name
        seed = str(config["seed"])
        self.name = re.sub(r"[^\w.-]+", "_", f"{strategy}-seed{seed}-{dataset[:60]}-{setup.task.name}")
        tags = {"dataset": dataset, "task": setup.task.name, "strategy": strategy, "seed": seed}
        tags |= {"sweep": sweep} if sweep else {}
        params = config | {"strategy": {"name": strategy} | config.get("strategy", {})}
        with reaching("Nothing was trained. Start the server, or unset MLFLOW_TRACKING_URI."):
            self.client = connect()
            experiment = self._experiment(str(config["tracking"]["experiment"]))
            self.id = self.client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
            self._log(params=dict(_flat(params)))

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is not None:
            with suppress(Exception):  # the store may be what failed, and that error is the one to show
                self.client.set_terminated(self.id, "FAILED" if issubclass(kind, Exception) else "KILLED")

    @stage("Tracking in MLflow")
    def finish(self, outcome: Outcome, files: Path, out: Path) -> None:
        """Log the figures and `files`, a folder with nothing but the run's own. `out` may hold more."""
        with reaching(f"The models and results are safe in {out}."):
            self._log(metrics=list(_metrics(outcome)), tags=_tags(outcome, out))
            data = outcome.dataset
            profile = json.dumps({"num_rows": sum(map(len, outcome.rows.values()))})
            source = Dataset(data.name, data.digest[:32], "local", "{}", profile=profile)
            self.client.log_inputs(
                self.id, [DatasetInput(source, [InputTag("mlflow.data.context", "training")])]
            )
            self.client.log_artifacts(self.id, str(files))
            unread = [name for name, role, _ in data.summary if role in ("left out", "dropped")]
            model_id = None
            if not needs_own_code(outcome.models[outcome.chosen]):  # MLflow could not load such a model
                model_id = log_mlflow_model(self.client, self.id, files / "models" / outcome.chosen, unread)
            self._log(metrics=list(_figures(outcome, outcome.chosen)), model_id=model_id)
            self.client.set_terminated(self.id, "FINISHED")

    def _experiment(self, name: str) -> str:
        local = not os.environ.get("MLFLOW_TRACKING_URI")
        if (found := self.client.get_experiment_by_name(name)) is None:
            with suppress(MlflowException):  # a parallel job may have created it just now
                return self.client.create_experiment(
                    name, (STORE / "artifacts").resolve().as_uri() if local else None, EXPERIMENT_TAGS
                )
            found = self.client.get_experiment_by_name(name)
        if found is None or found.lifecycle_stage != "active":
            raise DerandError(
                f"The MLflow experiment {name!r} is deleted or unusable. Set tracking.experiment=NAME."
            )
        return found.experiment_id

    def _log(
        self, metrics: Any = (), params: Any = None, tags: Any = None, model_id: str | None = None
    ) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            self.id,
            [
                Metric(name, value, now, step, model_id)
                for name, value, step in metrics
                if math.isfinite(value)
            ],
            [Param(name, str(value)[:_LONGEST_TEXT]) for name, value in (params or {}).items()],
            [RunTag(name, value[:_LONGEST_TEXT]) for name, value in (tags or {}).items()],
        )


def _flat(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping) and not prefix:  # deeper keys are users' names, which MLflow may refuse
            yield from _flat(value, f"{prefix}{key}.")
        elif key != "_target_" and value is not None:
            yield (prefix[:-1] if key == "name" else prefix + key), value


def _metrics(outcome: Outcome) -> Iterator[tuple[str, float, int]]:
    for point in outcome.history:
        yield from ((name, value, int(point["step"])) for name, value in point.items() if name != "step")
    for method in outcome.results["method"].unique():
        if method != outcome.chosen or len(outcome.models) > 1:
            yield from _figures(outcome, method, prefix=f"{method}/")
    yield "members", len(outcome.ensemble.weights), 0


def _figures(outcome: Outcome, method: str, prefix: str = "") -> Iterator[tuple[str, float, int]]:
    by_split = outcome.results.set_index(["method", "split"]).loc[method]
    for split, row in by_split.iterrows():
        yield from ((f"{prefix}{split}/{name}", value, 0) for name, value in row.items())


def _tags(outcome: Outcome, out: Path) -> dict[str, str]:
    tags = {"out": str(out), "objective": f"{outcome.objective_name} ({outcome.direction})"}
    tags |= {f"searched.{key}": str(value) for key, value in outcome.searched.items()}
    for method in ("stochastic", *outcome.models):
        prefix = "" if method == outcome.chosen else f"{method}/"
        unmet = outcome.unmet(method)
        tags[f"{prefix}constraints"] = "unmet" if unmet else "met"
        tags |= {f"{prefix}unmet": "; ".join(unmet)} if unmet else {}
        tags |= (
            {f"{prefix}certificate": outcome.certificate.verdict(method)} if method in outcome.models else {}
        )
    if chose := outcome.models[outcome.chosen].origin.get("chose"):
        tags["chose"] = chose
    return tags
