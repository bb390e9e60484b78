"""Occam's hammer for the models that were drawn at random, on the rows that steered the draw."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from derand_torch.guarantees.occam import hammer, power, razor, subset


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
