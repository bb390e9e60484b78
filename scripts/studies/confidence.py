"""How often models meet their constraints in the population, with and without a confidence.

Samples are drawn with replacement from a finite population, so every model's true rates are exact counts.
"""

import argparse
import logging
import warnings
from collections import defaultdict

import lightning as L
import torch
from torch import Tensor

import derand_torch as dr
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows, count_members, count_model
from derand_torch.training.loader import TensorBatches

Batch = tuple[Tensor, Tensor, Tensor]


def make_population(rows: int = 200_000) -> Batch:
    """The group shifts one feature and the base rate, so the most accurate classifier is unfair."""
    random = torch.Generator().manual_seed(0)
    group = torch.randint(2, (rows,), generator=random)
    x = torch.randn(rows, 5, generator=random)
    x[:, 0] += 1.5 * group
    y = torch.rand(rows, generator=random) < torch.sigmoid(1.5 * x[:, 0] + 1.5 * x[:, 1] - 1)
    return x, y.long(), group


def true_figures(
    population: Batch, seed: int, confidence: float | None, settings: argparse.Namespace
) -> dict[str, Figures]:
    """Train on one sample, and measure each model on the whole population."""
    random = torch.Generator().manual_seed(seed)
    draws = torch.randint(len(population[0]), (2, settings.rows), generator=random)
    train, validation = (tuple(column[rows] for column in population) for rows in draws)
    problem = dr.Problem(settings.constraints)
    lagrangian = dr.Lagrangian(confidence=confidence)
    post = dr.Derandomize(dr.Hashing(seed=seed), dr.VarBin(seed=seed), dr.Auto(seed=seed))
    trainer = L.Trainer(
        callbacks=[lagrangian, post],
        max_steps=settings.steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = (TensorBatches(trainer, rows, None, settings.steps, seed) for rows in (train, validation))
    trainer.fit(dr.Linear(problem, train[0]), *loaders)

    x, y, group = population
    everyone, ensemble = Rows([Inputs((x,))], Labels.of(y, group)), lagrangian.ensemble
    assert ensemble is not None
    compiled = CompiledProblem.of(problem, 1, everyone.labels)
    tables = {"stochastic": ensemble.expected(count_members(ensemble.members, compiled, everyone))}
    tables |= {name: count_model(model, compiled, everyone) for name, model in post.models.items()}
    return {name: compiled.figures(compiled.terms(table)) for name, table in tables.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--rows", type=int, default=5000, help="for training, and as many for validation")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--confidence", type=float, default=0.9)
    parser.add_argument("--constraints", default="equalized_odds(0.05)")
    settings = parser.parse_args()
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    population, results = make_population(), defaultdict(list)
    for seed in range(settings.samples):
        for confidence in (None, settings.confidence):
            for name, figures in true_figures(population, seed, confidence, settings).items():
                results[name].append((figures.violation <= 0, figures.objective))
    print("| Model | Met without | Met with | Error without | Error with |\n|---|---|---|---|---|")
    for name, runs in results.items():
        met, error = torch.tensor(runs).view(-1, 2, 2).mean(0).T.tolist()
        print(f"| {name} | {met[0]:.0%} | {met[1]:.0%} | {error[0]:.4f} | {error[1]:.4f} |")


if __name__ == "__main__":
    main()
