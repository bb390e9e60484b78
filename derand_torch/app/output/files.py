"""The files of a run."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import OmegaConf

from derand_torch.app.output.report import PLOTS, write_report
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.settings.files import Config
from derand_torch.app.settings.interpolation import escaped
from derand_torch.progress import counted, stage
from derand_torch.saving.folder import DESCRIPTION, WEIGHTS
from derand_torch.saving.save_load import save

_EVIDENCE = ("results.csv", "splits.csv", "frontier.csv", "certificate.json", "report.html", "config.yaml")


def planned_files(strategies: Iterable[str]) -> list[str]:
    """All that a run with these strategies may write."""
    models = [f"models/{name}/{file}" for name in strategies for file in (DESCRIPTION, WEIGHTS)]
    return [*models, *_EVIDENCE, *(f"plots/{name}.png" for name in PLOTS)]


@stage("Writing the run's files")
def write_files(out: Path, outcome: Outcome, run_name: str) -> None:
    outcome = _with_saved_models(outcome, out / "models")
    outcome.results.to_csv(out / "results.csv", index=False)
    if len(outcome.frontier):
        outcome.frontier.to_csv(out / "frontier.csv", index=False)
    splits = outcome.dataset.positions
    rows = np.concatenate([split.numpy() for split in splits.values()])
    codes = np.repeat(np.arange(len(splits), dtype=np.int8), [len(split) for split in splits.values()])
    order = rows.argsort(kind="stable")
    table = pd.DataFrame({"row": rows[order], "split": pd.Categorical.from_codes(codes[order], list(splits))})
    table.to_csv(out / "splits.csv", index=False)
    text = json.dumps(outcome.certificate.to_json(), indent=1, ensure_ascii=False, allow_nan=False)
    (out / "certificate.json").write_text(text + "\n", encoding="utf-8")
    (out / "config.yaml").write_text(config_text(outcome.config), encoding="utf-8")
    with stage("Drawing the report"):
        write_report(outcome, out, run_name)


def _with_saved_models(outcome: Outcome, folder: Path) -> Outcome:
    """Save each model under its strategy's name. The certificate then names them by their checksums."""
    checksums = {}
    for name, model in counted("Saving the models", outcome.models.items()):
        save(
            model,
            folder / name,
            schema=outcome.dataset.schema,
            problem=outcome.compiled.problem,
            strategy=name,
        )
        checksums[name] = json.loads((folder / name / DESCRIPTION).read_bytes())["checksum"]
    return replace(outcome, certificate=outcome.certificate.naming(checksums))


def config_text(config: Config) -> str:
    return OmegaConf.to_yaml(escaped(config))
