"""A run's folder and the files in it."""

import itertools
import json
import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import OmegaConf

from derand_torch.app.outcome import Outcome
from derand_torch.app.report import write_report
from derand_torch.app.settings import OUTPUTS
from derand_torch.encoding.prepare import Dataset
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.problem import Problem
from derand_torch.saving.save_load import save

_OURS = (
    "models",
    "plots",
    "results.csv",
    "splits.csv",
    "frontier.csv",
    "certificate.json",
    "report.html",
    "config.yaml",
)


def check_free(out: Path | None, overwrite: bool) -> None:
    if out is None or not out.exists():
        return
    if not out.is_dir():
        raise DerandError(f"out={out} is a file. Choose a folder.")
    if not overwrite and any((out / name).exists() for name in _OURS):
        raise DerandError(f"{out} already holds a run. Choose another out=, or set overwrite=true.")


def claim(out: Path | None, name: str, overwrite: bool) -> Path:
    """Create the folder. An earlier run in it is removed only now, when there is a new one to replace it."""
    if out is None:
        OUTPUTS.mkdir(exist_ok=True)
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        for attempt in itertools.count(1):
            out = OUTPUTS / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                out.mkdir()
                break
            except FileExistsError:
                continue
    assert out is not None
    check_free(out, overwrite)
    for path in (out / name for name in _OURS):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    (out / "models").mkdir(parents=True)
    return out


def write_models(out: Path, models: dict[str, Deterministic], dataset: Dataset, problem: Problem) -> None:
    for name, model in models.items():
        save(model, out / "models" / name, schema=dataset.schema, problem=problem, strategy=name)


def write_evidence(out: Path, outcome: Outcome) -> None:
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
    OmegaConf.save(outcome.config, out / "config.yaml")
    write_report(outcome, out)
