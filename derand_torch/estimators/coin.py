"""A strategy's selector, applied to the raw rows of a model from outside torch."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators import raw
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import class_at
from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import Grid, ProjectedBatch
from derand_torch.kernels.selectors import Hashed, Selector
from derand_torch.rates.labels import Labels
from derand_torch.saving.model import keys_of
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import generator
from derand_torch.strategies.clustering import Space
from derand_torch.strategies.randomized import Randomized

_SAMPLE_ROWS = 16_384
_SAMPLE_NUMBERS = 2**24


class Trial(NamedTuple):
    """The training rows' chances and groups, and by how much any decisions on them break the constraints."""

    chances: np.ndarray
    group: np.ndarray | None
    violation: Callable[[np.ndarray], float]


class _Chances:
    """Each row's chances out of RANGE, and the rows that they leave `open`. Only those need a position."""

    def __init__(self, chances: np.ndarray) -> None:
        ends = torch.from_numpy(chances.cumsum(1) * RANGE).round()
        mass = ends.diff(prepend=ends.new_zeros(len(ends), 1))
        largest, self._likeliest = mass.max(1)
        self.open = np.flatnonzero(largest < RANGE)
        self._mass = mass[self.open]

    def outcomes(self, positions: Iterable[Tensor]) -> np.ndarray:
        outcome = self._likeliest.clone()
        if len(self.open):
            outcome[self.open] = class_at(torch.cat(list(positions)), self._mass)
        return outcome.numpy()


class Coin:
    """Gives each row a fixed position in 0..RANGE − 1, from its inputs and never from its scores."""

    def __init__(
        self, strategy: Randomized, X: Any, columns: Sequence[Any] | None, trial: Trial | None
    ) -> None:
        if strategy.seeds > 1 and trial is None:
            raise DerandError("Choosing among seeds needs labels and a problem. Leave seeds at 1.")
        self.columns = columns
        self.clustered = getattr(strategy, "clusters", None) is not None
        if self.clustered and (X is None or not raw.count(X)):
            raise DerandError(f"{strategy.name} fits clusters, so it needs training rows. Pass them as X=.")
        x = self._sample(X) if self.clustered else torch.zeros(1, 1)
        # Raw columns differ widely in size, and the largest would make every cluster.
        x = torch.where(x.isfinite(), x, torch.nan)
        self.mean = x.nanmean(0).nan_to_num()
        self.spread = (x - self.mean).square().nanmean(0).sqrt().nan_to_num()
        self.spread[self.spread == 0] = 1
        x = self._standard(x)
        self.grid = Grid.fit(x)
        family = strategy.family(Space(self.grid, Rows([Inputs((x,))], Labels(torch.zeros(len(x))))))
        random = generator(strategy.seed, "draws")
        draws = (family(random) for _ in range(strategy.seeds))
        self.selector = self._choose(draws, X, trial) if trial and strategy.seeds > 1 else next(draws)

    def decide(self, X: Any, chances: np.ndarray, group: np.ndarray | None, key: Any) -> np.ndarray:
        """The outcome whose interval of `chances` `[rows, outcomes]` holds each row's position."""
        drawn = _Chances(chances)
        if key is None:
            return drawn.outcomes(self._positions(self.selector, self._inputs(X, drawn.open, group)))
        if self.clustered:
            raise DerandError("Only Hashing() without clusters hashes on a key. Leave key out.")
        by_key = Hashed(Key(), self.selector.fields()["hash_keys"])
        return drawn.outcomes(
            [by_key(ProjectedBatch(Inputs(()), keys_of(key, len(chances))[drawn.open], None))[1]]
        )

    def _choose(self, draws: Iterable[Selector], X: Any, trial: Trial) -> Selector:
        """The first draw whose decisions on the training rows meet the constraints, or else the closest."""
        drawn = _Chances(trial.chances)
        tried = {}
        blocks = list(self._inputs(X, drawn.open, trial.group))
        for selector in draws:
            tried[selector] = trial.violation(drawn.outcomes(self._positions(selector, blocks)))
            if tried[selector] <= 0:
                break
        else:
            warnings.warn(
                f"None of {len(tried)} seeds meets the constraints on the training rows. The closest, which "
                f"is kept, exceeds them by {min(tried.values()):.4f}. Loosen them, or try more seeds.",
                DerandWarning,
                stacklevel=5,
            )
        return min(tried, key=tried.__getitem__)

    def _positions(self, selector: Selector, blocks: Iterable[Inputs]) -> Iterator[Tensor]:
        return (selector(ProjectedBatch(inputs, None, self.grid, selector))[1] for inputs in blocks)

    def _inputs(self, X: Any, rows: np.ndarray, group: np.ndarray | None) -> Iterator[Inputs]:
        start = 0
        for x in raw.matrices(X, rows, self.columns):
            own = rows[start : (start := start + len(x))]
            if self.clustered:
                yield Inputs((self._standard(x),))
            else:
                yield Inputs((x,) if group is None else (x, torch.from_numpy(group[own])))

    def _sample(self, X: Any) -> Tensor:
        width = next(raw.matrices(X, np.arange(1), self.columns)).shape[1]
        stride = -(-raw.count(X) // max(256, min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // width)))
        return torch.cat(list(raw.matrices(X, np.arange(0, raw.count(X), stride), self.columns)))

    def _standard(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.mean):
            raise DerandError(f"The training rows had {len(self.mean)} columns, but these have {x.shape[1]}.")
        return ((x - self.mean) / self.spread).nan_to_num(0.0)
