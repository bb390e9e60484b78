"""One-sided bounds on a weighted mean of independent units. A unit is a row, or all the rows of one key."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import betainc, betainccinv, betaincinv, ndtr

_HALVINGS = 26
_ROUNDING = 1e-9
_STEPS = 100  # of a convolution's grid, in one standard deviation
_SCORES = np.linspace(-7, 7, 57)  # the nodes of an integral over quantiles, as normal scores
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()


@dataclass(frozen=True)
class Moments:
    """Of units that each have a value v and a weight w, scaled so that the heaviest weighs 1."""

    weight: float  # Σ w
    total: float  # Σ w·v
    squares: tuple[float, float, float]  # Σ w², Σ w²·v and Σ w²·v²
    least: float
    most: float

    @staticmethod
    def of(totals: np.ndarray, weights: np.ndarray, times: np.ndarray | int = 1) -> "Moments":
        """Each unit occurs `times`."""
        if not (counted := weights > 0).any():
            return Moments.of_rows(0, 0)
        scale = weights.max()
        times = np.broadcast_to(times, weights.shape)[counted]
        totals = totals[counted] / scale
        weights = weights[counted] / scale
        values = totals / weights
        squares = (times @ weights**2, times @ (weights * totals), times @ totals**2)
        return Moments(times @ weights, times @ totals, squares, values.min(), values.max())

    @staticmethod
    def of_rows(hits: float, rows: float) -> "Moments":
        """Of rows that weigh 1 and count 0 or 1."""
        return Moments(rows, hits, (rows, hits, hits), float(hits >= rows), float(hits > 0))

    @property
    def size(self) -> float:
        """How many units of equal weight these are worth, by Kish's rule."""
        return self.weight**2 / self.squares[0] if self.weight else 0.0

    def spread(self, centre: float) -> float:
        """Σ w²·(v − centre)²."""
        plain, once, twice = self.squares
        return max(0.0, twice - 2 * centre * once + centre**2 * plain)

    def mirrored(self) -> "Moments":
        """Of 1 − v."""
        squares = (self.squares[0], self.squares[0] - self.squares[1], self.spread(1.0))
        return Moments(self.weight, self.weight - self.total, squares, 1 - self.most, 1 - self.least)


class Mean(Protocol):
    """Each end is wrong with probability at most `level`."""

    def least(self, level: float) -> float: ...

    def most(self, level: float) -> float: ...


class Reach(NamedTuple):
    """`start` + `span` · Beta(a, b). Its upper quantiles are upper confidence bounds."""

    start: float
    span: float
    a: float
    b: float

    @staticmethod
    def of(moments: Moments) -> "Reach":
        """The mean with one more unit, as heavy as any and of value 1, when each weight is drawn afresh.

        The weights are multiplied by exponential draws, and a beta is matched to the result's range, mean and
        variance. For equal weights and values of 0 or 1, this is exactly Clopper and Pearson's.
        """
        span = 1 - moments.least
        if span < _ROUNDING:
            return Reach(1.0, 0.0, 1.0, 1.0)
        weight = moments.weight + 1
        mean = (moments.total + 1) / weight
        variance = (moments.spread(mean) + (1 - mean) ** 2) / weight**2
        place = min((mean - moments.least) / span, 1 - _ROUNDING)
        size = place * (1 - place) * span**2 / max(variance, _ROUNDING**2)
        return Reach(moments.least, span, place * size, (1 - place) * size)

    def most(self, level: float) -> float:
        return self.start + self.span * float(betainccinv(self.a, self.b, level))


class Share:
    """A share of rows."""

    def __init__(self, moments: Moments) -> None:
        self._upward = Reach.of(moments)
        self._downward = Reach.of(moments.mirrored())

    def least(self, level: float) -> float:
        return 1 - self._downward.most(level)

    def most(self, level: float) -> float:
        """
        >>> round(Share(Moments.of_rows(0, 100)).most(0.025), 4)
        0.0362
        """
        return self._upward.most(level)

    def reach(self, factor: float) -> Reach:
        """That of `factor` times the share."""
        start, span, a, b = self._upward if factor > 0 else self._downward
        return Reach(min(factor, 0) + abs(factor) * start, abs(factor) * span, a, b)


@dataclass(frozen=True)
class FScore:
    """F₁ rises with the one share TP / (TP + FP + FN). Any other rises with both precision and recall."""

    beta: float
    shares: list[Share]

    def least(self, level: float) -> float:
        return self._score([share.least(level / len(self.shares)) for share in self.shares])

    def most(self, level: float) -> float:
        return self._score([share.most(level / len(self.shares)) for share in self.shares])

    def _score(self, shares: list[float]) -> float:
        if self.beta == 1:
            return 2 * shares[0] / (1 + shares[0])
        precision, recall = shares
        return (1 + self.beta**2) * precision * recall / max(self.beta**2 * precision + recall, 1e-300)


@dataclass(frozen=True)
class Loss:
    """The mean of a loss of 0 or more. `moments` are of the loss capped at 1, which `bounded` says it is.

    Both are in multiples of `unit`.
    """

    moments: Moments
    bounded: bool
    unit: float = 1.0

    def least(self, level: float) -> float:
        return self.unit * betting_bound(self.moments, level)

    def most(self, level: float) -> float:
        return self.unit * (1 - betting_bound(self.moments.mirrored(), level)) if self.bounded else math.inf


def betting_bound(moments: Moments, level: float) -> float:
    """A lower bound on the mean of values of 0 or more.

    If the mean is at most m, a stake s on each unit turns a wealth of 1 into Π(1 + s·w·(v − m)/m), whose
    expectation is at most 1. So m is refuted where the average wealth over a few stakes reaches 1 / `level`.
    """
    if moments.total <= 0:
        return 0.0
    stakes = 0.95 / 2 ** np.arange(2 + math.log2(max(1.0, moments.size)) // 2)

    def is_refuted(mean: float) -> bool:
        # log(1 + x) ≥ x − curve·x² for every x down to the worst loss that a unit brought.
        worst = stakes * min(moments.least / mean - 1, -1e-4)
        curve = (worst - np.log1p(worst)) / worst**2
        gain = stakes * (moments.total / mean - moments.weight)
        wealth = gain - curve * stakes**2 * moments.spread(mean) / mean**2
        return np.logaddexp.reduce(wealth) >= math.log(len(stakes) / level)

    refuted = 0.0
    standing = moments.total / moments.weight
    for _ in range(_HALVINGS):
        middle = (refuted + standing) / 2
        if is_refuted(middle):
            refuted = middle
        else:
            standing = middle
    return refuted


def melded(pairs: list[tuple[Reach, Reach]], level: float) -> np.ndarray:
    """Upper bounds on sums of two independent terms: the quantile of the sum of their reaches.

    This is the melded interval of Fay, Proschan and Brittain (2015).
    """
    ordered = [sorted(pair, key=_deviation) for pair in pairs]
    narrow, wide = np.array(ordered).transpose(1, 2, 0)[..., None]
    # The integral runs over the narrower term, against which the other's tail is smooth.
    start, span, a, b = narrow
    nodes = start + span * betaincinv(a, b, ndtr(_SCORES))
    start, span, a, b = wide
    inside = nodes[:, :1] + start
    outside = nodes[:, -1:] + start + span
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        place = ((middle - nodes - start) / np.maximum(span, _ROUNDING)).clip(0, 1)
        is_likely = betainc(b, a, 1 - place) @ _MASSES[:, None] > level
        inside = np.where(is_likely, middle, inside)
        outside = np.where(is_likely, outside, middle)
    return outside[:, 0]


def convolved(reaches: list[Reach], level: float) -> float:
    """As `melded`, for any number of independent terms. Each is rounded up to a grid."""
    step = max(math.hypot(*map(_deviation, reaches)) / _STEPS, _ROUNDING)
    least = 0.0
    masses = np.ones(1)
    for reach in reaches:
        start, span, a, b = reach
        points = np.arange(reach.most(1 - _ROUNDING), reach.most(_ROUNDING**2) + step, step)
        below = betainc(a, b, ((points[:-1] - start) / max(span, _ROUNDING)).clip(0, 1))
        masses = np.convolve(masses, np.diff(below, prepend=0, append=1))
        least += points[0]
    return least + step * int((masses[::-1].cumsum() > level).sum() - 1)


def _deviation(reach: Reach) -> float:
    size = reach.a + reach.b
    return reach.span * math.sqrt(reach.a * reach.b / (size + 1)) / size
