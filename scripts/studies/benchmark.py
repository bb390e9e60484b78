"""Speed and scale as ratios. Times are CPU seconds on one thread, or wall seconds with OMP_NUM_THREADS=2."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import benchmark_boosted
import benchmark_cnn
import benchmark_deciding
import benchmark_exports
import benchmark_fit
import benchmark_groups
import benchmark_networks
import benchmark_startup
import lightning as L
import torch
from common import DERAND, SECONDS, in_turn, measure, mlp, population, show, trainer, write_table
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import derand_torch as dr


def overhead() -> None:
    class Scorer(L.LightningModule):
        def __init__(self, problem: dr.Problem | None) -> None:
            super().__init__()
            self.network, self.problem = mlp(), problem

        def training_step(self, batch: Any, _: int) -> Tensor:
            x, y, group = batch
            if self.problem is None:
                return F.binary_cross_entropy_with_logits(self.network(x)[:, 0], y.float())
            return self.problem(self.network(x), y, group)

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    loader = DataLoader(TensorDataset(*population(15_000, 100)), batch_size=128, shuffle=True)
    in_turn(
        "30 epochs of a minibatch MLP",
        {
            "plain": lambda: trainer(max_epochs=30).fit(Scorer(None), loader),
            "with the callback": lambda: trainer(dr.Lagrangian(), max_epochs=30).fit(
                Scorer(dr.Problem(dr.equalized_odds())), loader
            ),
        },
    )


def scale() -> None:
    found = []
    for rows in (100_000, 1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            table = write_table(Path(folder, "rows.parquet"), rows)
            train = measure([*DERAND, "train", *table, "strategy=varbin", "out=run"], folder)
            predict = measure(
                [*DERAND, "predict", "run/models/varbin", "rows.parquet", "--out", "out.csv"], folder
            )
        found.append((f"{rows:,}", *train, *predict))
    show(
        "A whole run on ten features", ["rows", f"train, {SECONDS}", "GB", f"predict, {SECONDS}", "GB"], found
    )


def boosted_scale() -> None:
    found = []
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            table = write_table(Path(folder, "rows.parquet"), rows)
            command = [*DERAND, "train", *table, "model=boosted", "strategy=auto", "out=run"]
            found.append((f"{rows:,}", *measure(command, folder)))
    lines = [(*row, row[1] / found[0][1]) for row in found]
    show("A whole boosted run on ten features", ["rows", SECONDS, "GB", "ratio"], lines)


def beyond_memory() -> None:
    """Linux's limit on a process's own memory stands in for a small machine. Mapped files do not count."""
    limit, found = ["prlimit", "--data=3000000000"], []
    with tempfile.TemporaryDirectory() as folder:
        table = write_table(path := Path(folder, "rows.parquet"), 10_000_000, features=100)
        for command in (
            ["train", *table, "strategy=varbin", "out=run"],
            ["predict", "run/models/varbin", "rows.parquet", "--out", "out.csv"],
        ):
            seconds, _ = measure([*limit, *DERAND, *command], folder)
            found.append((command[0], path.stat().st_size / 1e9, seconds))
    show("Ten million rows of 100 features in 3 GB of memory", ["derand", "file, GB", SECONDS], found)


if __name__ == "__main__":
    # Whole commands come first, since a child's peak memory starts at what this process holds.
    commands = {each.__name__: each for each in (scale, boosted_scale, beyond_memory)}
    commands["startup"] = lambda: benchmark_startup.run(arguments.against)
    commands |= {"groups": benchmark_groups.run, "exports": benchmark_exports.run}
    with_splits = {"fit": benchmark_fit.run, "boosted": benchmark_boosted.run}
    others = {"inference": benchmark_deciding.run, "overhead": overhead}
    others |= {"networks": benchmark_networks.run, "cnn": benchmark_cnn.run}
    names = [*commands, *with_splits, *others]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--splits", type=int, default=10, help="how many `fit` and `boosted` average over")
    parser.add_argument("--against", metavar="COMMIT", help="what `startup` compares with")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(names):
        parser.error(f"there is no section {unknown.pop()!r}")
    sections = {name: partial(run, arguments.splits) for name, run in with_splits.items()} | others | commands
    for name in arguments.sections or names:
        sections[name]()
