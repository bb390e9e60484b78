"""Speed and scale as ratios. Times are CPU seconds, on one thread unless OMP_NUM_THREADS says otherwise."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import show, timed, trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import derand_torch as dr

DERAND = [sys.executable, "-m", "derand_torch"]


def population(rows: int, features: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    random = torch.Generator().manual_seed(seed)
    x, group = torch.randn(rows, features, generator=random), torch.randint(2, (rows,), generator=random)
    x[:, 0] += group
    return x, (x[:, :3].sum(1) + torch.randn(rows, generator=random) > 0.5).long(), group


def mlp(hidden: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(100, hidden), nn.ReLU(), nn.Linear(hidden, 1))


def in_turn(title: str, contenders: dict[str, Callable[[], Any]]) -> None:
    """Shows each one's least time against the first's. They take turns, so that a slow spell hits all."""
    least = np.min([[timed(work)[0] for work in contenders.values()] for _ in range(7)], axis=0).tolist()
    rows = [(name, time, time / least[0]) for name, time in zip(contenders, least, strict=True)]
    show(title, ["what", "CPU s", "ratio"], rows)


def fit() -> None:
    import benchmark_fit

    benchmark_fit.run()


def boosted() -> None:
    import benchmark_boosted

    benchmark_boosted.run()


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


def inference() -> None:
    from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient
    from sklearn.linear_model import LogisticRegression

    x, y, group = population(1_000_000, 100)
    train = x[:10_000], y[:10_000], group[:10_000]
    torch.manual_seed(0)

    def deciding(members: list[nn.Module], strategy: Any) -> Callable[[], Tensor]:
        problem = dr.Problem(dr.equalized_odds())
        models = dr.Derandomize(strategy).fit(members, [1.0] * len(members), *train, problem=problem)
        return partial(models[strategy.name], x)

    weight, linear = torch.randn(100, 5), [nn.Linear(100, 1) for _ in range(5)]
    in_turn(
        "A million rows, five linear members",
        {
            "a float32 product, x @ weight": lambda: x @ weight,
            "the same with the weights stored as nn.Linear does": partial(F.linear, x, weight.T.contiguous()),
            "varbin": deciding(linear, dr.VarBin()),
            "balanced": deciding(linear, dr.Balanced()),
            "hashing": deciding(linear, dr.Hashing()),
            "balanced, kmeans": deciding(linear, dr.Balanced(clustering="kmeans")),
        },
    )

    mitigator = ExponentiatedGradient(LogisticRegression(), EqualizedOdds(difference_bound=0.01))
    mitigator.fit(train[0].numpy(), train[1].numpy(), sensitive_features=train[2].numpy())
    members = int((mitigator.weights_ > 0).sum())
    in_turn(
        f"A million rows, {members} linear members, as many as Fairlearn's fit has",
        {
            "Fairlearn's predict": lambda: mitigator.predict(x.numpy()),
            "varbin": deciding([nn.Linear(100, 1) for _ in range(members)], dr.VarBin()),
        },
    )

    def scoring(member: nn.Module) -> Callable[[], Tensor]:
        member.double().requires_grad_(False)
        return lambda: torch.cat([member(block.double()) for block in x.split(2048)])

    for hidden in (64, 256):
        in_turn(
            f"A million rows, five MLP members with {hidden} hidden units",
            {
                "one member in float64": scoring(mlp(hidden)),
                "varbin": deciding([mlp(hidden) for _ in range(5)], dr.VarBin()),
            },
        )


def measure(command: list[str], folder: str, repeats: int = 1) -> tuple[float, float]:
    """A command's least CPU seconds, and its peak resident memory in GB."""
    found = []
    for _ in range(repeats):
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        found.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6))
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


def startup() -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure(
            [
                *DERAND,
                "train",
                *write_table(Path(folder, "small.parquet"), 2000),
                "strategy=varbin",
                "out=run",
            ],
            folder,
        )
        pq.read_table(Path(folder, "small.parquet")).to_pandas().head(100).to_csv(
            Path(folder, "small.csv"), index=False
        )
        stack, just_torch = "import lightning, mlflow, hydra", "import torch"
        commands = {
            "train +strategy=varbin cache=false": stack,
            "train cache=false": stack,
            "predict run/models/varbin small.csv": just_torch,
            "--help": just_torch,
        }
        base = {code: measure([sys.executable, "-c", code], folder, 3)[0] for code in (stack, just_torch)}
        times = {command: measure([*DERAND, *command.split()], folder, 2)[0] for command in commands}
    rows = [
        (name, times[name], code, base[code], times[name] / base[code]) for name, code in commands.items()
    ]
    show("Whole commands", ["derand", "CPU s", "against", "CPU s", "ratio"], rows)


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
    show("A whole run on ten features", ["rows", "train CPU s", "GB", "predict CPU s", "GB"], found)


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
    show("Ten million rows of 100 features in 3 GB of memory", ["derand", "file, GB", "CPU s"], found)


def groups() -> None:
    x, y, _ = population(100_000, 10)
    frame = pd.DataFrame(x.numpy()).add_prefix("x").assign(y=y.numpy())
    frame[["region", "age"]] = np.random.default_rng(0).integers(10, size=(len(frame), 2))
    frame["x0"] += frame["region"] / 10
    with tempfile.TemporaryDirectory() as folder:
        frame.to_parquet(Path(folder, "rows.parquet"))
        table = ["dataset=table", "dataset.path=rows.parquet", "dataset.target=y", "task.slack=0.2"]
        cost = measure([*DERAND, "train", *table, "dataset.groups=[region,age]", "out=run"], folder)
        results = pd.read_csv(Path(folder, "run/results.csv")).query("split == 'train'")
    rows = results[["method", "objective", "violation"]].to_numpy().tolist()
    title = f"100 intersectional groups: {cost[0]:.0f} CPU s and {cost[1]:.1f} GB"
    show(title, ["method", "train error", "violation"], rows)


if __name__ == "__main__":
    sections = {
        each.__name__: each
        for each in (fit, boosted, overhead, inference, startup, scale, beyond_memory, groups)
    }
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    chosen = parser.parse_args().sections or list(sections)
    if unknown := set(chosen) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")
    for name in chosen:
        sections[name]()
