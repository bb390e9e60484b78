"""The strategies' figures and plot in docs/. Needs COMPAS and Law School, and takes a few minutes.

Seed s sets the split, the training and the hash.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import fit, show
from matplotlib.figure import Figure

import derand_torch as dr
from derand_torch.app.tasks import RocMatching
from derand_torch.datasets import named_source
from derand_torch.encoding.prepare import Dataset, prepare
from derand_torch.kernels.deterministic import ByMember
from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.selectors import Shifted
from derand_torch.rates.presets import PRESETS
from derand_torch.solvers.rows import count_members, count_model
from derand_torch.strategies.orderliness import Neighbours

DATASETS, SEEDS = ("adult", "compas", "law_school"), range(10)
PARITIES = ("equalized_odds", "equal_opportunity", "demographic_parity")
PLOT = Path(__file__).parents[2] / "docs" / "images" / "strategies.png"
ROC = RocMatching(name="roc_matching", slack=0.01, fprs=[0.1, 0.2, 0.3, 0.4], fpr_tolerance=0.002)


def drift_and_order(dataset: Dataset, seed: int) -> tuple[dict[str, list[float]], float]:
    """Each method's train drift, test drift and orderliness, and the ensemble's mean min(f, 1 − f)."""
    strategies = {each.name: each for each in (dr.Threshold(), dr.BestIterate())}
    strategies |= {kind.name: kind(seed=seed) for kind in (dr.Draw, dr.Hashing, dr.VarBin, dr.LSH, dr.Auto)}
    strategies |= {f"balanced, {count}": dr.Balanced(seed=seed, clusters=count) for count in (16, 64)}
    strategies |= {
        f"balanced, 64, {c}": dr.Balanced(seed=seed, clustering=c) for c in ("kmeans", "projection")
    }
    lagrangian, _ = fit(ROC.problem(dataset), dataset.splits["train"], outputs=8, steps=360)
    ensemble, compiled, random = (
        lagrangian.ensemble,
        lagrangian._data.compiled,
        torch.Generator().manual_seed(seed),
    )
    models: dict[str, Any] = {name: each.fit(ensemble, lagrangian._data) for name, each in strategies.items()}
    like = models["balanced, 16"]
    shifts = Shifted(like.selector.clusters, torch.randint(RANGE, (16,), generator=random), None)
    models["random shifts, 16"] = ByMember(like.members, like.weights, shifts)

    found = defaultdict(list)
    for rows in (dataset.splits[split] for split in ("train", "test")):
        votes = ensemble.members(ensemble.members.project(rows.blocks[0]))
        exact = compiled.values(compiled.terms(ensemble.expected(compiled.table(votes, rows.labels))))
        coins = torch.multinomial(ensemble.weights, len(rows) * 20, True, generator=random).view(-1, 20)
        tables = {name: count_model(model, compiled, rows) for name, model in models.items()}
        tables["a coin per row"] = compiled.table(votes[torch.arange(len(rows))[:, None], coins], rows.labels)
        for name, table in tables.items():
            found[name].append((compiled.values(compiled.terms(table)) - exact).abs().amax(-1).mean().item())
    neighbours = Neighbours(rows, ensemble.members.grid.width)
    for name, model in models.items():
        found[name].append(neighbours.orderliness(model).same_member)
    found["a coin per row"].append(ensemble.weights.square().sum().item())
    f = ensemble.expected(votes.double().transpose(0, 1))
    return found, torch.minimum(f, 1 - f).mean().item()


def auto_on_parity(dataset: Dataset, task: str, seed: int) -> tuple[float, float]:
    """`auto`'s train violation, and its test error less the stochastic model's."""
    lagrangian, post = fit(dr.Problem(PRESETS[task]()), dataset.splits["train"], dr.Auto(seed=seed))
    ensemble, compiled = lagrangian.ensemble, lagrangian._data.compiled
    train, test = (dataset.splits[split] for split in ("train", "test"))
    on_train, on_test = (
        compiled.terms(count_model(post.models["auto"], compiled, rows)) for rows in (train, test)
    )
    stochastic = compiled.terms(ensemble.expected(count_members(ensemble.members, compiled, test)))
    return compiled.violation(on_train).item(), (compiled.loss(on_test) - compiled.loss(stochastic)).item()


def plot(means: dict[str, dict[str, Any]]) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (name, methods) in zip(figure.subplots(1, len(means), sharey=True), means.items(), strict=True):
        shown = {method: values for method, values in methods.items() if method.count(",") < 2}
        for (method, (_, drift, order)), marker in zip(shown.items(), "v^<osDP*Xph", strict=True):
            axes.scatter(
                order, drift, label=method, marker=marker, s=70, color="black" if "coin" in method else None
            )
        axes.set(title=name, xlabel="neighbours that share a member", yscale="log", xlim=(0, 1.05))
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("test drift (lower is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    means, parity = {}, []
    for name in DATASETS:
        datasets = [prepare(named_source(name), seed=seed) for seed in SEEDS]
        runs, randomness = zip(*map(drift_and_order, datasets, SEEDS), strict=True)
        means[name] = {method: np.mean([run[method] for run in runs], axis=0).tolist() for method in runs[0]}
        title = f"{name}, ROC matching, mean min(f, 1 − f) = {np.mean(randomness):.3f}"
        show(
            title,
            ["method", "train drift", "test drift", "orderliness"],
            [(m, *v) for m, v in means[name].items()],
        )
        for task in PARITIES:
            violations, costs = np.array([auto_on_parity(datasets[seed], task, seed) for seed in SEEDS]).T
            parity.append((name, task, violations.max().item(), costs.mean().item()))
    show("auto", ["dataset", "task", "worst train violation", "mean test error less the ensemble's"], parity)
    plot(means)
