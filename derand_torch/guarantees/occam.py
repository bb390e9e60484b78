"""The price of choosing by the data (Blanchard and Fleuret, "Occam's Hammer").

`razor` and `hammer` give the level at which to apply any bound from `tails`, so that the bound of the chosen
candidate is wrong with probability at most δ. Candidates and priors must be fixed before the rows are seen.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from derand_torch.arguments import checked
from derand_torch.errors import DerandError

Shape = Callable[[float], float]  # β(u) = ∫₀ᵘ x dγ(x), for a prior γ on the inverse density of the draw


def risk(confidence: float) -> float:
    """δ, for a confidence that the user gave."""
    return 1 - checked("confidence", confidence)


def razor(delta: float, prior: float) -> float:
    """For a candidate with this `prior` probability, chosen by any rule."""
    return delta * prior


def hammer(delta: float, density: float, shape: Shape, prior: float = 1.0) -> float:
    """For a candidate drawn at random: δ · π · β(1 / θ).

    `density` θ and `prior` π are the densities of the draw and of the prior at that candidate, against one
    reference measure. Only θ may depend on the rows.

    >>> hammer(0.1, density=4, shape=subset(0.25))
    0.025
    """
    return delta * prior * shape(1 / density)


def subset(least: float) -> Shape:
    """For a uniform draw from a set whose measure is at least `least`."""
    return lambda u: least if u >= least * (1 - 1e-12) else 0.0  # 1 / (1 / x) may round below x


def power(alpha: float) -> Shape:
    """For any draw: γ has the density x^((1 − α) / α) / α on [0, 1]."""
    return lambda u: min(u ** (1 + 1 / alpha), 1.0) / (alpha + 1)


def step_up(p_values: ArrayLike, prior: ArrayLike | None = None) -> np.ndarray:
    """Adjusted p-values: rejecting those at most δ keeps the false discovery rate at most δ.

    That holds under any dependence. It is the hammer with β(k) = k / Σ 1/i, for k rejections. `prior` weighs
    the hypotheses, and with equal weights this is the Benjamini-Yekutieli procedure.

    >>> step_up([0.01, 0.5]).round(3).tolist()
    [0.03, 0.75]
    """
    p_values = np.asarray(p_values, float)
    weights = np.ones_like(p_values) if prior is None else np.asarray(prior, float)
    if weights.shape != p_values.shape or not (np.isfinite(weights) & (weights > 0)).all():
        raise DerandError("Give each hypothesis one prior weight above 0.")
    scaled = p_values * weights.sum() / weights
    ranks = np.arange(1, len(p_values) + 1)
    order = scaled.argsort()
    adjusted = np.empty_like(scaled)
    adjusted[order] = np.minimum.accumulate((scaled[order] * (1 / ranks).sum() / ranks)[::-1])[::-1]
    return adjusted.clip(max=1)
