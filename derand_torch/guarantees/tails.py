"""Tails of the mean of independent rows. An interval's end is wrong with probability at most `level` / 2."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, betaincinv, rel_entr

Ends = tuple[np.ndarray, np.ndarray]

_HALVINGS = 50


def clopper_pearson(hits: ArrayLike, rows: ArrayLike, level: ArrayLike) -> Ends:
    """Exact binomial tails, for rows that each count 0 or 1. Without rows the interval is [0, 1].

    >>> [round(float(end), 4) for end in clopper_pearson(0, 100, 0.05)]
    [0.0, 0.0362]
    """
    hits = np.asarray(hits, float)
    tail = np.divide(level, 2)
    misses = np.subtract(rows, hits)
    low = np.where(hits > 0, betaincinv(hits, misses + 1, tail), 0.0)
    return low, np.where(misses > 0, 1 - betaincinv(misses, hits + 1, tail), 1.0)


def hoeffding(total: ArrayLike, rows: ArrayLike, level: ArrayLike) -> Ends:
    """For rows that each count between 0 and 1: every p with rows · KL(mean ‖ p) ≤ log(2 / level).

    This is the sharp form of Hoeffding's inequality. It lies within mean ± √(log(2 / level) / (2 · rows)).

    >>> [round(float(end), 4) for end in hoeffding(3, 100, 0.05)]
    [0.0037, 0.1005]
    """
    mean = np.clip(np.divide(total, np.where(np.greater(rows, 0), rows, 1)), 0, 1)
    with np.errstate(divide="ignore"):
        allowed = np.log(np.divide(2, level)) / rows

    def end(outside: np.ndarray) -> np.ndarray:
        inside = mean
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            within = _divergence(mean, middle) <= allowed
            inside = np.where(within, middle, inside)
            outside = np.where(within, outside, middle)
        return outside

    return end(np.zeros_like(mean)), end(np.ones_like(mean))


def log_tail(total: np.ndarray, rows: np.ndarray, mean: np.ndarray, exact: bool) -> np.ndarray:
    """log P(a total this high or higher) at the true `mean`: binomial if `exact`, else Hoeffding's bound."""
    if not exact:
        return np.where(total > rows * mean, -rows * _divergence((total / rows).clip(0, 1), mean), 0.0)
    with np.errstate(divide="ignore"):
        return np.where(total > 0, np.log(betainc(total, rows - total + 1, mean)), 0.0)


def _divergence(observed: np.ndarray, true: np.ndarray) -> np.ndarray:
    return rel_entr(observed, true) + rel_entr(1 - observed, 1 - true)
