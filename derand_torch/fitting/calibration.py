"""From the members' margins to the probability of each label.

Members are trained on costs, so their margins only rank rows. A rising curve, fitted to the
labels of some rows, makes them probabilities. It is kept in `origin`, and has no say in any decision.
"""

import math

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.heads import Heads
from derand_torch.kernels.members import lead, mean_scores
from derand_torch.solvers.rows import Rows

Curve = dict[str, list[float]]  # "margins", and the "log_odds" of the label at each

_MOST_ROWS = 50_000
_BLOCK = 2**13


def calibrate(model: Deterministic, rows: Rows) -> None:
    """Fit the curves of a classifier of tables. Boosted trees need none, and other models get none."""
    members = model.members
    is_table = members.row is not None and members.row["floating"] and len(members.row["shape"]) == 1
    if not is_table or members.output.kind == "regression" or isinstance(members.bank, Heads):
        return
    if model.has_own_calibration:
        return
    rows = rows.thinned(_MOST_ROWS)
    labels = rows.labels.map(Tensor.cpu)
    weight = np.ones(len(rows)) if labels.weight is None else labels.weight.numpy()
    margins = rows.each(lambda inputs, _: _margins(model, inputs.args[0])).cpu().numpy()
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


def label_probabilities(model: Deterministic, x: Tensor) -> np.ndarray:
    """A classifier's estimate of each label's probability: `[rows, classes]`."""
    if isinstance(bank := model.members.bank, Heads):
        return bank.scorer.label_probabilities(x).cpu().numpy()
    if "calibration" not in model.origin:
        raise DerandError(
            "This model was saved without the calibration that a score needs. Train it again with "
            "`derand train`, or with dr.Derandomize on a table of numbers and its labels."
        )
    margins = _margins(model, x).cpu().numpy()
    probabilities = np.column_stack(list(map(_along, model.origin["calibration"], margins.T)))
    if probabilities.shape[1] == 1:
        return np.column_stack([1 - probabilities, probabilities])
    return probabilities / probabilities.sum(1, keepdims=True)


def _margins(model: Deterministic, x: Tensor) -> Tensor:
    """`[rows, classes]`, or with two classes only the positive one's, by the first head."""
    with torch.no_grad():
        scores = torch.cat([mean_scores(model.members, block, model.weights) for block in x.split(_BLOCK)])
    if model.members.output.kind == "binary":
        return scores[:, :1]
    labels = torch.arange(scores.shape[1], device=scores.device)
    return torch.stack([lead(scores, label.expand(len(scores))) for label in labels], dim=1)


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


def _along(curve: Curve, margin: np.ndarray) -> np.ndarray:
    """Beyond its ends the curve goes on at its overall slope, so that the rows there keep their order."""
    margins = curve["margins"]
    log_odds = curve["log_odds"]
    slope = (log_odds[-1] - log_odds[0]) / ((margins[-1] - margins[0]) or 1)
    beyond = margin - margin.clip(margins[0], margins[-1])
    return 1 / (1 + np.exp(-(np.interp(margin, margins, log_odds) + slope * beyond).clip(-30, 30)))
