"""Fitting Adult under equalized odds: time and quality beside the peers, on the same rows and features."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import peers
import torch
from common import SECONDS, fit, show, timed

import derand_torch as dr
from derand_torch.datasets import named_source
from derand_torch.encoding.prepare import prepare
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members

SHORT = {"steps": 80, "every": 4}  # trainer.max_steps=80 solver.every=4
SLACKS = (0, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04)


def quality(decide: peers.Decide, x: Any, y: Any, group: Any) -> tuple[float, float]:
    """The expected error, and the largest gap in TPR or FPR."""
    yes = np.asarray(decide(x, group), float)
    gaps = [
        yes[(y == label) & (group == 0)].mean() - yes[(y == label) & (group == 1)].mean() for label in (0, 1)
    ]
    return np.abs(yes - y).mean(), np.abs(gaps).max()


def flips(decide: peers.Decide, x: Any, _: Any, group: Any) -> float:
    """The expected share of rows that two calls answer differently."""
    yes = np.asarray(decide(x, group), float)
    return np.mean(2 * yes * (1 - yes))


def ours(train: Any, strategy: Any, **schedule: int) -> peers.Decide:
    problem = dr.Problem(dr.equalized_odds(peers.SLACK))
    model = fit(problem, train, strategy, **schedule)[1].models[strategy.name]
    return lambda x, _: model(torch.from_numpy(x)).numpy()


def ours_frozen(scorer: Any, x: Any, y: Any, group: Any) -> peers.Decide:
    model = dr.from_scorer(
        scorer, x, y, group, problem=dr.Problem(dr.equalized_odds(peers.SLACK)), by_group=True
    )
    return lambda x, group: model.predict(x, sensitive_features=group)


def frontier(splits: Any) -> list[tuple[float, float]]:
    """Test error and gap at each slack, from the snapshots of one training."""
    pool = fit(dr.Problem(dr.equalized_odds(peers.SLACK)), splits["train"])[0].ensemble.pool
    compiled_problems = [
        CompiledProblem.of(dr.Problem(dr.equalized_odds(s)), 1, splits["train"].labels) for s in SLACKS
    ]
    on_test = compiled_problems[0].terms(count_members(pool.members, compiled_problems[0], splits["test"]))
    figures = [
        compiled.figures(best_mixture(compiled, pool.terms) @ on_test) for compiled in compiled_problems
    ]
    return [(each.objective, each.disparity) for each in figures]


def frozen_frontier(scorer: Any, train: Any, test: Any) -> list[tuple[float, float]]:
    """The same for thresholds by group on a frozen scorer."""
    problems = (dr.Problem(dr.equalized_odds(slack)) for slack in SLACKS)
    models = (dr.from_scorer(scorer, *train, problem=problem, by_group=True) for problem in problems)
    return [quality(lambda x, g, model=model: model.probabilities(x, g)[:, 1], *test) for model in models]


def run(count: int) -> None:
    found, frontiers = defaultdict(list), []
    for seed in range(count):
        splits = prepare(named_source("adult"), seed=seed).splits
        train, test = (
            (part.x.double().numpy(), part.labels.y.numpy(), part.labels.attributes["group"].numpy())
            for part in (splits["train"], splits["test"])
        )
        scorer = peers.logistic(*train[:2])
        contenders = {  # the cheap ones are timed thrice, so that first-call imports do not count
            "derand_torch, varbin": (partial(ours, splits["train"], dr.VarBin(seed=seed)), 3),
            "derand_torch, auto": (partial(ours, splits["train"], dr.Auto(seed=seed)), 1),
            "derand_torch, varbin, 80 steps": (
                partial(ours, splits["train"], dr.VarBin(seed=seed), **SHORT),
                3,
            ),
            "ExponentiatedGradient": (partial(peers.exponentiated_gradient, *train), 1),
            "Cooper, 2,000 steps": (partial(peers.cooper_lagrangian, *train), 1),
            "derand_torch, from_scorer": (partial(ours_frozen, scorer, *train), 3),
            "OxonFair": (partial(peers.oxonfair, scorer, *train), 3),
            "ThresholdOptimizer": (partial(peers.threshold_optimizer, scorer, *train), 3),
            "error-parity": (partial(peers.error_parity, scorer, *train), 3),
        }
        for name, (work, repeats) in contenders.items():
            seconds, decide = timed(work, repeats)
            found[name].append(
                (seconds, quality(decide, *train)[1], *quality(decide, *test), flips(decide, *test))
            )
        frontiers.append(np.hstack([frontier(splits), frozen_frontier(scorer, train, test)]))
    means = [(name, *np.mean(values, axis=0).tolist()) for name, values in found.items()]
    header = ["tool", SECONDS, "train gap", "test error", "test gap", "flips", "our time / theirs"]
    for title, rows in (("Training, group unseen", means[:5]), ("A frozen scorer, group seen", means[5:])):
        show(title, header, [(*row, rows[0][1] / row[1]) for row in rows])
    show(
        "Our frontier on the test rows",
        ["slack", "error, group unseen", "gap", "error, frozen scorer", "gap"],
        np.c_[SLACKS, np.mean(frontiers, axis=0)].tolist(),
    )
