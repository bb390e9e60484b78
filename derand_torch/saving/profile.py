"""Histograms of the inputs and the score in training, against which an audit measures drift."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from derand_torch.encoding.features import Scalar, Text
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs

SCORE = "the score"  # beside the columns' names
_BINS = 10
_MOST_ROWS = 20_000

Histogram = dict[str, list[Any]]  # its "edges", and the "counts" of its bins


def profile_of(module: Deterministic, schema: Schema, x: Tensor) -> dict[str, Histogram]:
    """For a model's `origin["profile"]`, from its training rows `x`."""
    sample = x[:: math.ceil(len(x) / _MOST_ROWS)]
    return {name: histogram(values) for name, values in profiled_values(module, schema, sample).items()}


def profiled_values(module: Deterministic, schema: Schema, x: Tensor) -> dict[str, np.ndarray]:
    """One number a row for the score and for each column but texts. NaN is missing or unseen."""
    values = {}
    if module.members.output.kind == "binary":
        with suppress(DerandError):  # the first models were saved without a score
            values[SCORE] = module.label_probabilities(Inputs((x,)))[:, 1].cpu().numpy()
    for feature, places in schema.placed_features():
        block = x[:, places.start : places.stop].cpu().numpy()
        if isinstance(feature, Scalar) and feature.flagged:
            values[feature.column] = np.where(block[:, 1], np.nan, block[:, 0])
        elif len(places) == 1:
            values[feature.column] = block[:, 0].copy()
        elif not isinstance(feature, Text):
            level = block @ np.arange(1, len(places) + 1, dtype=np.float32)
            values[feature.column] = np.where(level > 0, level, np.nan)
    return values


def histogram(values: np.ndarray) -> Histogram:
    """Cut at deciles. A value that fills half a bin, such as a category or zero, has a bin to itself."""
    present = np.sort(values[~np.isnan(values)]).astype(np.float64)
    deciles = np.unique(present[len(present) * np.arange(1, _BINS) // _BINS]) if len(present) else present
    ties = np.searchsorted(present, deciles, side="right") - np.searchsorted(present, deciles)
    just_below = np.nextafter(deciles[ties >= len(values) / (2 * _BINS)], -np.inf)
    edges = np.union1d(deciles, just_below).tolist()
    return {"edges": edges, "counts": counts_in(values, edges).tolist()}


def counts_in(values: np.ndarray, edges: list[float]) -> np.ndarray:
    """NaN sorts after infinity, and so into a last bin of its own."""
    return np.bincount(np.searchsorted([*edges, np.inf], values), minlength=len(edges) + 2)
