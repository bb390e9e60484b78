"""A stochastic model from outside torch, with its coin replaced by one of the strategies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import raw
from derand_torch.estimators.coin import Coin, Trial
from derand_torch.strategies.base import Strategy
from derand_torch.strategies.randomized import Randomized
from derand_torch.strategies.threshold import Threshold


@dataclass(frozen=True)
class Groups:
    """The groups that a model knows. `spellings` maps each one's column values to its index."""

    spellings: dict[tuple[str, ...], int]
    columns: Sequence[str] = ()

    def index(self, sensitive_features: Any, rows: int) -> np.ndarray:
        if sensitive_features is None:
            raise DerandError("This model decides by group. Call predict(X, sensitive_features=...).")
        given = raw.columns_in(sensitive_features, rows, "sensitive_features")
        names = self.columns if self.columns and set(self.columns) <= set(given) else given
        codes, found = raw.factorize([given[name] for name in names])
        for group in found:
            if group not in self.spellings:
                name = " & ".join(group)
                known = map(" & ".join, self.spellings)
                raise DerandError(
                    f"Group {name!r} was not seen in training, and the model needs groups. "
                    + nearest(name, known)
                )
        return np.array([self.spellings[group] for group in found], np.int64)[codes]


@dataclass(frozen=True)
class Lottery:
    """What a stochastic model draws from.

    `chances(X, group)` gives each row's probability of each outcome, `[rows, outcomes]`. Its `group` is the
    rows' index into `groups`, or None if the model does not use any. The outcomes are `classes`
    (by default numbered), or in regression the members' `values(X)`. `columns` are those of X in training.
    With `passes_groups`, `group` is instead whatever the caller gave.
    """

    chances: Callable[[Any, Any], np.ndarray]
    classes: Sequence[Any] | None = None
    values: Callable[[Any], np.ndarray] | None = None
    groups: Groups | None = None
    columns: Sequence[Any] | None = None
    passes_groups: bool = False


class StableModel:
    """Gives a row the same decision every time, alone or in any batch, and keeps the lottery's rates."""

    def __init__(
        self, lottery: Lottery, strategy: Strategy, X: Any = None, trial: Trial | None = None
    ) -> None:
        if not isinstance(strategy, Threshold | Randomized):
            raise DerandError(
                f"{strategy!r} does not apply to a model from outside torch. "
                "Use dr.Hashing(), dr.LSH(), dr.VarBin() or dr.Threshold()."
            )
        columns = getattr(X, "columns", None) if lottery.columns is None else lottery.columns
        self.strategy = strategy
        self._lottery = lottery
        self._coin = Coin(strategy, X, columns, trial) if isinstance(strategy, Randomized) else None

    def predict(self, X: Any, sensitive_features: Any = None, key: Any = None) -> np.ndarray:
        """One decision a row. With `key`, such as customer ids, `Hashing` hashes that in place of the row."""
        lottery = self._lottery
        if not raw.count(X):
            return np.array([] if lottery.classes is None else lottery.classes)[:0]
        chances, group = self._chances(X, sensitive_features)
        if self._coin is None and lottery.values:
            return (lottery.values(X) * chances).cumsum(1)[:, -1]
        outcome = self._coin.decide(X, chances, group, key) if self._coin else chances.argmax(1)
        if lottery.values:
            return lottery.values(X)[np.arange(len(outcome)), outcome]
        return outcome if lottery.classes is None else np.asarray(lottery.classes)[outcome]

    def probabilities(self, X: Any, sensitive_features: Any = None) -> np.ndarray:
        """The stochastic model's chance of each class (in regression, member): `[rows, outcomes]`."""
        return self._chances(X, sensitive_features)[0]

    def _chances(self, X: Any, sensitive_features: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The lottery's chances, and the numbers that stand for the rows' groups in the hash."""
        lottery = self._lottery
        rows = raw.count(X)
        if lottery.passes_groups and sensitive_features is not None:
            columns = pd.DataFrame(raw.columns_in(sensitive_features, rows, "sensitive_features"))
            return lottery.chances(X, sensitive_features), torch.cat(
                list(raw.matrices(columns, np.arange(rows)))
            ).numpy()
        group = lottery.groups.index(sensitive_features, rows) if lottery.groups else None
        return lottery.chances(X, group), group
