"""From the members' margins to the probability of each label.

Members are trained on costs, so their margins only rank rows. A rising curve, fitted to the
labels of some rows, makes them probabilities. It is kept in `origin`, and has no say in any decision.
"""

import math

import numpy as np
from torch import Tensor

from derand_torch.kernels.curves import Curve, margins_of
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.heads import Heads
from derand_torch.solvers.rows import Rows

_MOST_ROWS = 50_000


def calibrate(model: Deterministic, rows: Rows) -> None:
    """Fit the curves of a classifier. Boosted trees need none."""
    members = model.members
    if members.output.kind == "regression" or isinstance(members.bank, Heads):
        return
    if model.has_own_calibration:
        return
    rows = rows.thinned(_MOST_ROWS)
    labels = rows.labels.map(Tensor.cpu)
    weight = np.ones(len(rows)) if labels.weight is None else labels.weight.numpy()
    margins = rows.each(lambda inputs, _: margins_of(members, model.weights, inputs)).cpu().numpy()
    usable = (weight > 0) & np.isfinite(margins).all(1)
    if not usable.any():
        return
    classes = range(members.output.width) if members.output.kind == "multiclass" else [1]
    y = labels.y.numpy()[usable]
    curves = [
        rising_curve(margin, y == label, weight[usable])
        for margin, label in zip(margins[usable].T, classes, strict=True)
    ]
    model.origin = {**model.origin, "calibration": curves}


def rising_curve(margin: np.ndarray, has_label: np.ndarray, weight: np.ndarray) -> Curve:
    """The label's share in equal bins of the margin, with neighbours pooled until it rises."""
    from scipy.optimize import isotonic_regression  # deciding needs no SciPy

    weight = weight / weight.mean()
    count = max(2, round(math.sqrt(len(margin)) / 4))
    edges = np.quantile(margin, np.linspace(0, 1, count + 1)[1:-1])
    # Rows that tie at an edge get a bin of their own, so that a margin with few values keeps them apart.
    tied = [edge for edge in np.unique(edges) if (margin == edge).mean() > 0.5 / count]
    edges = np.sort([*edges, *np.nextafter(tied, -np.inf)])
    bins = np.unique(np.searchsorted(edges, margin), return_inverse=True)[1]
    sizes = np.bincount(bins, weight)
    # One made-up row of the overall share keeps every bin off 0 and 1.
    overall = (weight @ has_label + 0.5) / (len(margin) + 1)
    pooled = isotonic_regression(
        (np.bincount(bins, weight * has_label) + overall) / (sizes + 1), weights=sizes
    )
    starts = pooled.blocks[:-1]
    centres = np.add.reduceat(np.bincount(bins, weight * margin), starts) / pooled.weights
    shares = pooled.x[starts]
    return {"margins": centres.tolist(), "log_odds": np.log(shares / (1 - shares)).tolist()}
