"""What the studies share: quiet training on a named dataset, and timing."""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import derand_torch as dr
from derand_torch.app.modules import build_module
from derand_torch.app.settings import CONF
from derand_torch.app.setup import Setup
from derand_torch.encoding.prepare import Split
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.training.loader import TensorBatches

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


def trainer(*callbacks: L.Callback, **settings: Any) -> L.Trainer:
    quiet: Any = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return L.Trainer(callbacks=list(callbacks), accelerator="cpu", **quiet, **settings)


def fit(
    problem: dr.Problem, train: Split, *strategies: Any, outputs: int = 1, steps: int = 150, **settings: Any
) -> tuple[Any, Any]:
    """The two callbacks, after training the linear model as the application does."""
    lagrangian, post = dr.Lagrangian(**settings), dr.Derandomize(*strategies)
    runner = trainer(lagrangian, post, max_steps=steps)
    batches = TensorBatches(runner, (train.x, train.y, train.attributes), None, steps, 0)
    runner.fit(dr.Linear(problem, train.x, outputs), batches)
    return lagrangian, post


def setup_of(*overrides: str) -> Setup:
    """The rows and the problem that the application would work on."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config: Any = OmegaConf.to_container(compose("config", list(overrides)), resolve=True)
    return Setup.of(config)


def fit_boosted(setup: Setup, *strategies: Any, **settings: Any) -> tuple[Any, Any]:
    """The two callbacks, after fitting `model=boosted` as the application does."""
    lagrangian, post = dr.Lagrangian(**settings), dr.Derandomize(*strategies)
    train, runner = setup.dataset.splits["train"], trainer(lagrangian, post, max_epochs=1)
    batches = TensorBatches(runner, (train.x, train.y, train.attributes), None, 1, 0)
    runner.fit(build_module(setup, setup.compiled.problem), batches, batches)
    return lagrangian, post


def rows_of(split: Split) -> Rows:
    return Rows([Inputs((split.x,))], Labels(split.y, split.attributes))


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least CPU time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
