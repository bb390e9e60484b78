"""The price of choosing by the data (Blanchard and Fleuret, "Occam's Hammer").

`razor` and `hammer` give the level at which to apply any bound from `tails`, so that the bound of the chosen
candidate is wrong with probability at most δ. Candidates and priors must be fixed before the rows are seen.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Price:
    """`level` stands in for δ. `razor_level` is what a free choice among the candidates would have cost."""

    form: str
    candidates: int
    level: float
    razor_level: float


def is_drawn(origin: Mapping[str, Any]) -> bool:
    return "draw" in origin or "selection" in origin


def redrawn_level(origin: Mapping[str, Any], delta: float) -> float:
    """What is left of δ for a draw that was kept because of the rows.

    Draw k gets the prior 1/(k(k + 1)). These sum to 1, so a bound holds for all draws at once, and so for
    whichever is kept.
    """
    if "redraws" not in origin:
        return delta
    kept = origin["redraws"]["kept"]
    return razor(delta, 1 / (kept * (kept + 1)))


def price(origin: Mapping[str, Any], tightened: bool, delta: float) -> Price | None:
    """`tightened` says that the ensemble's weights were chosen on the validation rows.

    None where that made the candidates themselves depend on those rows.
    """
    if selection := origin.get("selection"):
        if tightened:
            return None
        count = selection["candidates"]
        least = math.ceil(selection["least_share"] * count) / count
        form = "subset"
        level = hammer(delta, count / selection["kept"], subset(least))
    elif tightened:
        count = origin["draw"]["candidates"]
        density = count * origin["draw"]["probability"]
        # Half of γ lies on the razor's case, so a draw that is nearly certain costs at most twice the razor.
        shapes = subset(1 / count), power(max(1.0, math.log(count)))
        form = "general"
        level = hammer(delta, density, lambda u: sum(shape(u) for shape in shapes) / 2)
    else:
        # The weights never saw these rows, so they serve as the reference measure and the draw is free.
        count = origin["draw"]["candidates"]
        form = "fixed weights"
        level = hammer(delta, 1.0, subset(1.0))
    return Price(form, count, level, razor(delta, 1 / count))
