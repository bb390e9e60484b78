"""Whole runs with many groups: how the time grows with their number, and what the models reach."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import DERAND, SECONDS, measure, population, show

TRAIN = [*DERAND, "train", "dataset=table", "dataset.path=rows.parquet", "dataset.target=y", "out=run"]


def table(rows: int, **counts: int) -> pd.DataFrame:
    """With a column of so many groups for each name. One feature tells of the first."""
    x, y, _ = population(rows, 10)
    frame = pd.DataFrame(x.numpy()).add_prefix("x").assign(y=y.numpy())
    random = np.random.default_rng(0)
    frame = frame.assign(**{name: random.integers(count, size=rows) for name, count in counts.items()})
    name, count = next(iter(counts.items()))
    return frame.assign(x0=frame["x0"] + frame[name] / count)


def whole_run(frame: pd.DataFrame, *overrides: str) -> tuple[float, float, pd.DataFrame]:
    """Seconds, GB, and each method's figures on the training rows."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_parquet(Path(folder, "rows.parquet"))
        cost = measure([*TRAIN, *overrides], folder)
        results = pd.read_csv(Path(folder, "run/results.csv")).query("split == 'train'")
    return *cost, results.set_index("method")[["objective", "violation"]]


def growth() -> None:
    found = []
    for model in ("linear", "boosted"):
        runs = {
            groups: whole_run(table(20_000, group=groups), "dataset.groups=[group]", f"model={model}")
            for groups in (20, 200)
        }
        found += [
            (model, groups, seconds, seconds / runs[20][0], memory, *results.loc["auto"])
            for groups, (seconds, memory, results) in runs.items()
        ]
    header = ["model", "groups", SECONDS, "ratio", "GB", "train error, auto", "violation"]
    show("A whole run on 20,000 rows under equalized odds", header, found)


def intersections() -> None:
    frame = table(100_000, region=10, age=10)
    seconds, memory, results = whole_run(frame, "dataset.groups=[region,age]", "task.slack=0.2")
    title = f"100 intersectional groups: {seconds:.0f} {SECONDS} and {memory:.1f} GB"
    show(title, ["method", "train error", "violation"], results.reset_index().to_numpy().tolist())


def run() -> None:
    growth()
    intersections()
