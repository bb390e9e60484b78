"""Encodes the ordinary cells of a few rows in one sweep, since taking a column costs more than encoding it.

A cell is ordinary if it is a level as training spelled it, or a number within the range of training. It has
nothing to warn of or refuse. A column with any other cell is left to its feature's own `encode`.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.encoding.features import Feature, OneHot, Scalar, rounded_to_float32, standard_scores

FEW_ROWS = 64

Cells = list[Any]


def ordinary_blocks(features: list[Feature], frame: pd.DataFrame, found: dict) -> dict[int, np.ndarray]:
    """By index in `features`, the leading `[places, rows]` of those whose cells are all ordinary.

    Their other places are zero. `found` gives the frame's name for each feature's column.
    """
    if not 0 < len(frame) <= FEW_ROWS:
        return {}
    columns = dict(zip(frame.columns.tolist(), frame.to_numpy(object).T.tolist(), strict=True))
    blocks = {}
    numbers = {}
    for index, feature in enumerate(features):
        cells = columns[found[feature.column]]
        if isinstance(feature, OneHot):
            codes = [_code(feature, cell) for cell in cells]
            if min(codes) >= 0:
                blocks[index] = np.equal.outer(np.arange(max(codes) + 1), codes)
        elif isinstance(feature, Scalar) and all(_is_in_range(feature, cell) for cell in cells):
            numbers[index] = feature, cells
    return blocks | dict(zip(numbers, _scores(list(numbers.values())), strict=True))


def _code(feature: OneHot, cell: Any) -> int:
    if type(cell) in (str, int):
        return feature.known_codes.get(str(cell), -1)
    is_missing = cell is None or cell is pd.NA or (type(cell) is float and math.isnan(cell))
    return feature.known_codes[None] if is_missing else -1


def _is_in_range(feature: Scalar, cell: Any) -> bool:
    is_number = type(cell) is float or (type(cell) is int and abs(cell) < 2**53)
    return is_number and feature.type != "date" and feature.low <= cell <= feature.high


def _scores(numbers: list[tuple[Scalar, Cells]]) -> list[np.ndarray]:
    if not numbers:
        return []
    values = np.array([cells for _, cells in numbers], np.float64)
    mean, scale, single = np.array([(each.mean, each.scale, each.single) for each, _ in numbers]).T[..., None]
    scores = standard_scores(np.where(single, rounded_to_float32(values), values), mean, scale)
    return list(scores[:, None])
