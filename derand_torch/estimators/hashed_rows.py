"""What a strategy sees of the raw rows of a model from outside torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.estimators import raw
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import Grid
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import Strategy
from derand_torch.strategies.hashing import Hashing
from derand_torch.strategies.threshold import Threshold

_SAMPLE_ROWS = 16_384
_SAMPLE_NUMBERS = 2**24


class HashedRows:
    """A hash of the whole row reads its cells and its group. Clusters read the standardised cells."""

    def __init__(self, strategy: Strategy, X: Any, columns: Sequence[Any] | None = None) -> None:
        self.columns = getattr(X, "columns", None) if columns is None else columns
        hashes_whole_row = isinstance(strategy, Hashing) and strategy.clusters is None
        self.clustered = not (hashes_whole_row or isinstance(strategy, Threshold))
        if self.clustered and (X is None or not raw.count(X)):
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
        return Rows([Inputs((x,))], Labels(torch.zeros(len(x))))

    def inputs(self, X: Any, rows: np.ndarray, scores: Tensor, group: np.ndarray | None) -> Iterator[Inputs]:
        """The given `rows` of `X` in blocks, each with its `scores`."""
        start = 0
        for x in raw.matrices(X, rows, self.columns):
            own = rows[start : start + len(x)]
            start += len(x)
            if self.clustered:
                yield Inputs((self._standard(x),), scores=scores[own])
            else:
                yield Inputs((x,) if group is None else (x, torch.from_numpy(group[own])), scores=scores[own])

    def _sample(self, X: Any) -> Tensor:
        width = next(raw.matrices(X, np.arange(1), self.columns)).shape[1]
        stride = -(-raw.count(X) // max(256, min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // width)))
        return torch.cat(list(raw.matrices(X, np.arange(0, raw.count(X), stride), self.columns)))

    def _standard(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.mean):
            raise DerandError(f"The training rows had {len(self.mean)} columns, but these have {x.shape[1]}.")
        return ((x - self.mean) / self.spread).nan_to_num(0.0)


def scores_alone(scores: Tensor) -> Inputs:
    """For whatever reads only the members' votes, so that no cell need be converted."""
    return Inputs((torch.zeros(1, 1).expand(len(scores), 1),), scores=scores)
