"""What a strategy sees of the raw rows of a model from outside torch: numbers to hash or to cluster.

Each cell is read by its value alone, because pandas infers other types for one row than for many.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.intake import count_rows
from derand_torch.errors import DerandError
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import Grid
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import Strategy
from derand_torch.strategies.hashing import Hashing
from derand_torch.strategies.threshold import Threshold

_SAMPLE_ROWS = 16_384
_SAMPLE_NUMBERS = 2**24
_NUMBERS = 2**22  # made dense at once
_TRUTHS = {"true": 1.0, "false": 0.0}


class HashedRows:
    """A hash of the whole row reads its cells and its group. Clusters read the standardised cells."""

    def __init__(self, strategy: Strategy, X: Any, columns: Sequence[Any] | None = None) -> None:
        self.columns = getattr(X, "columns", None) if columns is None else columns
        hashes_whole_row = isinstance(strategy, Hashing) and strategy.clusters is None
        self.clustered = not (hashes_whole_row or isinstance(strategy, Threshold))
        if self.clustered and (X is None or not count_rows(X)):
            raise DerandError(f"{strategy.name} fits clusters, so it needs training rows. Pass them as X=.")
        x = self._sample(X) if self.clustered else torch.zeros(1, 1)
        # Raw columns differ widely in size, and the largest would make every cluster.
        x = torch.where(x.isfinite(), x, torch.nan)
        self.mean = x.nanmean(0).nan_to_num()
        self.spread = (x - self.mean).square().nanmean(0).sqrt().nan_to_num()
        self.spread[self.spread == 0] = 1
        self.grid = Grid.fit(self._standard(x))

    def cluster_rows(self, X: Any) -> Rows:
        x = self._standard(self._sample(X)) if self.clustered else torch.zeros(1, 1)
        return Rows.of(x, Labels(torch.zeros(len(x))))

    def inputs(self, X: Any, rows: np.ndarray, scores: Tensor, group: np.ndarray | None) -> Iterator[Inputs]:
        """The given `rows` of `X` in blocks, each with its `scores`."""
        start = 0
        for x in matrices(X, rows, self.columns):
            own = rows[start : start + len(x)]
            start += len(x)
            if self.clustered:
                yield Inputs((self._standard(x),), scores=scores[own])
            else:
                yield Inputs((x,) if group is None else (x, torch.from_numpy(group[own])), scores=scores[own])

    def _sample(self, X: Any) -> Tensor:
        width = next(matrices(X, np.arange(1), self.columns)).shape[1]
        stride = -(-count_rows(X) // max(256, min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // width)))
        return torch.cat(list(matrices(X, np.arange(0, count_rows(X), stride), self.columns)))

    def _standard(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.mean):
            raise DerandError(f"The training rows had {len(self.mean)} columns, but these have {x.shape[1]}.")
        return ((x - self.mean) / self.spread).nan_to_num(0.0)


def scores_alone(scores: Tensor) -> Inputs:
    """For whatever reads only the members' votes, so that no cell need be converted."""
    return Inputs((scores,), scores=scores)


def matrices(table: Any, rows: np.ndarray, columns: Sequence[Any] | None = None) -> Iterator[Tensor]:
    """The given `rows` in float32 blocks. Of a DataFrame, `columns` are taken if it has them all."""
    if isinstance(table, pd.DataFrame):
        table = table[list(columns)] if columns is not None and set(columns) <= set(table.columns) else table
    elif hasattr(table, "tocsr"):
        table = table.tocsr()
    else:
        table = np.asarray(table, object if isinstance(table, list | tuple) else None).reshape(len(table), -1)
    step = max(1, _NUMBERS // max(1, table.shape[1]))
    for start in range(0, len(rows), step):
        block = getattr(table, "iloc", table)[rows[start : start + step]]
        yield torch.from_numpy(_matrix(block.toarray() if hasattr(table, "tocsr") else block)).float()


def _matrix(block: pd.DataFrame | np.ndarray) -> np.ndarray:
    kinds = [dtype.kind for dtype in block.dtypes] if isinstance(block, pd.DataFrame) else [block.dtype.kind]
    if set(kinds) <= set("biuf"):
        return _floats(block) if isinstance(block, pd.DataFrame) else np.asarray(block, np.float64, order="C")
    return np.column_stack([_column(column) for _, column in pd.DataFrame(block).items()])


def _floats(numbers: pd.DataFrame | pd.Series) -> np.ndarray:
    return np.array(numbers.to_numpy(np.float64, na_value=np.nan), order="C")


def _column(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return _floats(column)
    codes, cells = pd.factorize(column)
    return np.array([*map(_number, cells), np.nan])[codes]


def _number(cell: Any) -> float:
    """Text becomes one of the 2²⁴ fractions that float32 holds exactly."""
    if isinstance(value := _value(cell), str):
        return int.from_bytes(blake2b(value.encode(errors="replace"), digest_size=3).digest()) / 2**24
    return value


def _value(cell: Any) -> float | str:
    if pd.isna(cell):
        return np.nan
    if isinstance(cell, date | np.datetime64):
        return str(pd.Timestamp(cell)).removesuffix(" 00:00:00")
    try:
        return float(cell)
    except (TypeError, ValueError):
        text = str(cell).strip()
        return _TRUTHS.get(text.lower(), text)
