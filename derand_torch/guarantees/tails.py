"""Tails of the mean of independent rows."""

import numpy as np
from scipy.special import betainc, rel_entr


def log_tail(total: np.ndarray, rows: np.ndarray, mean: np.ndarray, exact: bool) -> np.ndarray:
    """log P(a total this high or higher) at the true `mean`: binomial if `exact`, else Hoeffding's bound."""
    if not exact:
        return np.where(total > rows * mean, -rows * _divergence((total / rows).clip(0, 1), mean), 0.0)
    with np.errstate(divide="ignore"):
        return np.where(total > 0, np.log(betainc(total, rows - total + 1, mean)), 0.0)


def _divergence(observed: np.ndarray, true: np.ndarray) -> np.ndarray:
    return rel_entr(observed, true) + rel_entr(1 - observed, 1 - true)
