"""Spares a few rows the reading of cells that are spelled just as they were in training."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

FEW_ROWS = 256  # for more, reading a column's distinct cells costs less than recalling each


class Recall:
    """Gives the codes that `read` gives a column. It asks `read` once for those of `levels`, and keeps them.

    So the code of a level, and of a missing cell, must not depend on the other cells of its column.
    """

    def __init__(self, read: Callable[[pd.Series], np.ndarray], levels: list[str]) -> None:
        self.read = read
        cells = [*levels, None]
        self.codes = dict(zip(cells, read(pd.Series(cells, dtype=object)).tolist(), strict=True))

    def __call__(self, column: pd.Series) -> np.ndarray:
        if len(column) <= FEW_ROWS:
            codes = [self._code(cell) for cell in column.tolist()]
            if codes and None not in codes:
                return np.array(codes, np.int64)
        return self.read(column)

    def _code(self, cell: Any) -> int | None:
        if type(cell) in (str, int):
            return self.codes.get(str(cell))
        is_missing = cell is None or cell is pd.NA or (type(cell) is float and math.isnan(cell))
        return self.codes[None] if is_missing else None
