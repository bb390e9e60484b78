"""The files of a run."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from omegaconf import OmegaConf

from derand_torch.app.output.report import PLOTS, write_report
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.settings.config import Config
from derand_torch.fitting.calibration import calibrate
from derand_torch.progress import counted, stage
from derand_torch.rates.problem import Problem
from derand_torch.saving.folder import DESCRIPTION, WEIGHTS
from derand_torch.saving.reasons import ordinary_values
from derand_torch.saving.save_load import save

_EVIDENCE = ("results.csv", "splits.csv", "frontier.csv", "certificate.json", "report.html", "config.yaml")


def planned_files(strategies: Iterable[str]) -> list[str]:
    """All that a run with these strategies may write."""
    models = [f"models/{name}/{file}" for name in strategies for file in (DESCRIPTION, WEIGHTS)]
    return [*models, *_EVIDENCE, *(f"plots/{name}.png" for name in PLOTS)]


@stage("Writing the run's files")
def write_files(out: Path, outcome: Outcome, problem: Problem) -> None:
    _write_models(out / "models", outcome, problem)
    outcome = outcome.saved_in(out / "models")
    outcome.results.to_csv(out / "results.csv", index=False)
    if len(outcome.frontier):
        outcome.frontier.to_csv(out / "frontier.csv", index=False)
    splits = outcome.dataset.splits
    rows = np.concatenate([split.rows.numpy() for split in splits.values()])
    codes = np.repeat(np.arange(len(splits), dtype=np.int8), [len(split.rows) for split in splits.values()])
    order = rows.argsort(kind="stable")
    table = pd.DataFrame({"row": rows[order], "split": pd.Categorical.from_codes(codes[order], list(splits))})
    table.to_csv(out / "splits.csv", index=False)
    text = json.dumps(outcome.certificate.to_json(), indent=1, ensure_ascii=False, allow_nan=False)
    (out / "certificate.json").write_text(text + "\n", encoding="utf-8")
    (out / "config.yaml").write_text(config_text(outcome.config), encoding="utf-8")
    with stage("Drawing the report"):
        write_report(outcome, out)


def _write_models(folder: Path, outcome: Outcome, problem: Problem) -> None:
    """Each with what its scores and reasons need."""
    schema = outcome.dataset.schema
    # A network is surer of its own training rows than it may be of others.
    held_out = outcome.rows.get("val", outcome.rows["train"])
    ordinary = {}  # most strategies keep the whole ensemble, and these depend on nothing else
    for name, model in counted("Saving the models", outcome.models.items()):
        calibrate(model, held_out)
        ensemble = model.members, *model.weights.tolist()
        if ensemble not in ordinary:
            ordinary[ensemble] = ordinary_values(model, schema, outcome.dataset.splits["train"].x)
        model.origin = {**model.origin, "ordinary": ordinary[ensemble]}
        save(model, folder / name, schema=schema, problem=problem, strategy=name)


def config_text(config: Config) -> str:
    return OmegaConf.to_yaml(_literal(config))


def _literal(node: Any) -> Any:
    """The config is resolved, so a `${` in it is part of a name, and must be read back as one."""
    if isinstance(node, dict):
        return {key: _literal(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_literal, node))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
