"""The best mixture for ratios, worst groups and class means, against a grid over all mixtures."""

import numpy as np
import pytest
import torch

import derand_torch as dr
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.mixing import best_mixture

random = np.random.default_rng(0)
ROWS = 1000
GROUP = random.integers(2, size=ROWS)
SCORE = random.normal(size=ROWS) + GROUP
Y = (SCORE + random.logistic(size=ROWS) > 1).astype(int)
CUTS = np.array([[-0.5, 0.2], [1.6, 0.3], [0.2, 1.7], [1.0, 1.0]])  # of each member, for each group
VOTES = CUTS[:, GROUP] < SCORE
GRID = np.array([(a, b, c, 40 - a - b - c) for a, b, c in np.ndindex(41, 41, 41) if a + b + c <= 40]) / 40


def figures(weights):
    """Of each mixture, counted from its rows' chances of being accepted."""
    kinds = [(label == Y) & (group == GROUP) for label in (0, 1) for group in (0, 1)]
    sizes = np.array([kind.sum() for kind in kinds]).reshape(2, 2)
    wrong, right = (weights @ np.array([VOTES[:, kind].sum(1) for kind in kinds]).T).T.reshape(2, 2, -1)
    tpr, fpr = right / sizes[1, :, None], wrong / sizes[0, :, None]
    accuracy = np.array([1 - wrong.sum(0) / sizes[0].sum(), right.sum(0) / Y.sum()])
    return {
        "error()": (wrong.sum(0) + Y.sum() - right.sum(0)) / ROWS,
        "fscore()": 2 * right.sum(0) / (Y.sum() + right.sum(0) + wrong.sum(0)),
        "gmean()": np.sqrt(accuracy.prod(0)),
        "worst_class()": accuracy.min(0),
        "worst(precision())": (right / (right + wrong)).min(0),
        "max(worst(fnr()), worst(fpr()))": np.maximum(1 - tpr, fpr).max(0),
        "gap(tpr())": np.ptp(tpr, axis=0),
        "gap(precision())": np.ptp(right / (right + wrong), axis=0),
        "gap(0.5 * tpr() + 0.5 * fpr())": np.ptp((tpr + fpr) / 2, axis=0),
    }


@pytest.mark.parametrize(
    ("objective", "bounded"),
    [
        ("fscore()", "gap(tpr())"),
        ("fscore()", "gap(precision())"),
        ("error()", "gap(precision())"),
        ("error()", "gap(0.5 * tpr() + 0.5 * fpr())"),
        ("worst(precision())", "gap(tpr())"),
        ("max(worst(fnr()), worst(fpr()))", "gap(precision())"),
        ("gmean()", "gap(tpr())"),
        ("worst_class()", "gap(tpr())"),
    ],
)
def test_no_mixture_on_a_grid_is_better(objective, bounded):
    problem = dr.Problem(f"{bounded} <= 0.02", objective=objective)
    labels = Labels.of(Y, GROUP)
    compiled = CompiledProblem.of(problem, 1, labels)
    terms = compiled.terms(compiled.table(torch.from_numpy(VOTES.T), labels))
    weights = best_mixture(compiled, terms)

    sign = -1 if problem.maximize else 1
    own = figures(weights.numpy()[None])
    grid = figures(GRID)
    assert compiled.figures(weights @ terms).objective == pytest.approx(own[objective].item())
    assert own[bounded] <= 0.02
    assert sign * own[objective] <= (sign * grid[objective])[grid[bounded] <= 0.02].min() + 1e-4
