"""What the studies share: rows, quiet training on a named dataset, and timing.

Hydra and the application are imported where they are used, so that a study can run without them.
"""

import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import derand_torch as dr
from derand_torch.solvers.rows import Rows
from derand_torch.training.loader import TensorBatches

if TYPE_CHECKING:
    from derand_torch.app.run.setup import Setup

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.simplefilter("ignore")

DERAND = [sys.executable, "-m", "derand_torch"]
THREADS = torch.get_num_threads()
# CPU time ignores a busy machine's other work, but cannot show what a second thread gains.
CLOCK, SECONDS = (time.process_time, "CPU s") if THREADS == 1 else (time.perf_counter, "wall s")
TREES = {"n_estimators": 150, "num_leaves": 15, "learning_rate": 0.07, "n_jobs": THREADS, "verbose": -1}


def trainer(*callbacks: L.Callback, **settings: Any) -> L.Trainer:
    quiet: Any = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return L.Trainer(callbacks=list(callbacks), accelerator="cpu", **quiet, **settings)


def fit(
    problem: dr.Problem, train: Rows, *strategies: Any, outputs: int = 1, steps: int = 150, **settings: Any
) -> tuple[Any, Any]:
    """The two callbacks, after training the linear model as the application does."""
    lagrangian, post = dr.Lagrangian(**settings), dr.Derandomize(*strategies)
    runner = trainer(lagrangian, post, max_steps=steps)
    batches = TensorBatches(runner, (train.x, train.labels.y, train.labels.attributes), None, steps, 0)
    runner.fit(dr.Linear(problem, train.x, outputs), batches)
    return lagrangian, post


def setup_of(*overrides: str) -> "Setup":
    """The rows and the problem that the application would work on."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    from derand_torch.app.run.setup import Setup
    from derand_torch.app.settings.files import CONF

    with initialize_config_dir(str(CONF), version_base="1.3"):
        config: Any = OmegaConf.to_container(compose("config", list(overrides)), resolve=True)
    return Setup.of(config)


def fit_boosted(setup: "Setup", strategy: dr.Strategy, confidence: float | None = None) -> tuple[Any, Any]:
    """The ensemble and the model of `model=boosted`, as the application fits them without its cache."""
    from derand_torch.encoding.schema import one_hot_runs
    from derand_torch.fitting import pipeline
    from derand_torch.fitting.boosted.heads import fit_heads
    from derand_torch.fitting.boosted.probabilities import ScorerRecipe

    data = pipeline.prepare(setup.compiled.problem, setup.compiled.output.width, setup.rows["train"])
    recipe = ScorerRecipe(one_hot_runs(setup.dataset.schema))
    pool, data, _, widen = fit_heads(data, recipe, smoothing=True)
    ensemble = pipeline.weigh(pool, data, confidence, widen=widen)
    return ensemble, pipeline.derandomize(ensemble, data, {strategy.name: strategy})[strategy.name]


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = CLOCK()
        result = work()
        times.append(CLOCK() - start)
    return min(times), result


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )


def population(rows: int, features: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    random = torch.Generator().manual_seed(seed)
    x, group = torch.randn(rows, features, generator=random), torch.randint(2, (rows,), generator=random)
    x[:, 0] += group
    return x, (x[:, :3].sum(1) + torch.randn(rows, generator=random) > 0.5).long(), group


def mlp(hidden: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(100, hidden), nn.ReLU(), nn.Linear(hidden, 1))


def in_turn(title: str, contenders: dict[str, Callable[[], Any]], turns: int = 7) -> None:
    """Shows each one's least time against the first's. They take turns, so that a slow spell hits all."""
    least = np.min([[timed(work)[0] for work in contenders.values()] for _ in range(turns)], axis=0).tolist()
    rows = [(name, time, time / least[0]) for name, time in zip(contenders, least, strict=True)]
    show(title, ["what", SECONDS, "ratio"], rows)


def measure(command: list[str], folder: str, repeats: int = 1) -> tuple[float, float]:
    """A command's least seconds, and its peak resident memory in GB."""
    found = []
    for _ in range(repeats):
        start = CLOCK()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        seconds = usage.ru_utime + usage.ru_stime if THREADS == 1 else CLOCK() - start
        found.append((seconds, usage.ru_maxrss / 1e6))
    return min(found)


def write_table(path: Path, rows: int, features: int = 10) -> list[str]:
    """Writes a Parquet file in parts, and returns the overrides that train on it."""
    names = [*(f"x{i}" for i in range(features)), "y", "group"]
    parts = (population(min(100_000, rows), features, seed) for seed in range(max(1, rows // 100_000)))
    tables = (pa.table([*x.T.contiguous().numpy(), y.numpy(), group.numpy()], names) for x, y, group in parts)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return ["dataset=table", f"dataset.path={path}", "dataset.target=y", "dataset.groups=[group]"]
