"""Standardises the many numbers of a few rows at once, since taking a column costs more than encoding it."""

import numpy as np
import pandas as pd

from derand_torch.encoding.features import Feature, Scalar, rounded_to_float32, standard_scores
from derand_torch.encoding.recall import FEW_ROWS
from derand_torch.tables.values import is_plain_number

_FEW_COLUMNS = 8


def ordinary_scores(features: list[Feature], frame: pd.DataFrame, found: dict) -> dict[int, np.ndarray]:
    """By index in `features`, the scores of those whose cells are all numbers in the range of training.

    Such a column has nothing to flag, warn of or refuse. `found` gives the frame's name for each column.
    """
    numbers = {
        i: each for i, each in enumerate(features) if isinstance(each, Scalar) and each.type == "number"
    }
    if len(frame) > FEW_ROWS or len(numbers) < _FEW_COLUMNS:
        return {}
    typed = enumerate(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
    places = {name: place for place, (name, dtype) in typed if is_plain_number(dtype)}
    numbers = {i: each for i, each in numbers.items() if found[each.column] in places}
    columns = frame.take([places[found[each.column]] for each in numbers.values()], axis=1)
    values = columns.to_numpy(np.float64)

    fields = [(each.mean, each.scale, each.low, each.high, each.single) for each in numbers.values()]
    mean, scale, low, high, single = np.array(fields).reshape(-1, 5).T
    is_ordinary = ((low <= values) & (values <= high)).all(0)
    values = np.where(is_ordinary, values, mean)
    scores = standard_scores(np.where(single, rounded_to_float32(values), values), mean, scale)
    return {i: own for i, own, is_kept in zip(numbers, scores.T, is_ordinary, strict=True) if is_kept}
