"""A stochastic model from outside torch, with its coin replaced by one of the strategies."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import raw
from derand_torch.estimators.deciding import Decided
from derand_torch.estimators.hashed_rows import HashedRows, scores_alone
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import ByMember, Deterministic, Vote
from derand_torch.kernels.hashing import RANGE
from derand_torch.rates.problem import Problem
from derand_torch.saving.model import keys_of
from derand_torch.strategies.base import Strategy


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
class Outside:
    """The part of a stochastic model that stays in its own library.

    `scores(X, group)` gives what the members read of each row, `[rows, ...]`. Its `group` is the rows' index
    into `groups`, or None if the model does not use any. The outcomes are `classes` (by default numbered),
    or in regression the members' `values(X)`. `columns` are those of X in training. Where `scores` calls
    the user's own `function`, `group` is instead whatever the caller gave.
    """

    scores: Callable[[Any, Any], np.ndarray]
    classes: Sequence[Any] | None = None
    values: Callable[[Any], np.ndarray] | None = None
    groups: Groups | None = None
    columns: Sequence[Any] | None = None
    function: Callable[..., Any] | None = None

    @property
    def reads_groups(self) -> bool:
        if self.function is None:
            return self.groups is not None
        return "sensitive_features" in inspect.signature(self.function).parameters


class StableModel:
    """Gives a row the same decision every time, alone or in any batch, and keeps the lottery's rates."""

    def __init__(
        self,
        outside: Outside,
        strategy: Strategy,
        rows: HashedRows,
        module: Deterministic,
        problem: Problem | None = None,
    ) -> None:
        self.strategy = strategy
        self._problem = problem
        self._outside = outside
        self._rows = rows
        self._module = module

    def predict(self, X: Any, sensitive_features: Any = None, key: Any = None) -> np.ndarray:
        """One decision a row. With `key`, such as customer ids, `Hashing` hashes that in place of the row."""
        outside = self._outside
        if not raw.count(X):
            return np.array([] if outside.classes is None else outside.classes)[:0]
        scores, group = self._scores(X, sensitive_features)
        probabilities = self._probabilities(scores)
        if outside.values and isinstance(self._module, Vote):
            return (outside.values(X) * probabilities).cumsum(1)[:, -1]
        outcome = probabilities.argmax(1)
        if isinstance(self._module, ByMember):
            # Reading a row's cells costs most, so only those of contested rows are read.
            contested = np.flatnonzero(probabilities.max(1) < 1)
            outcome[contested] = self._by_hash(self._module, X, contested, scores, group, key)
        if outside.values:
            return outside.values(X)[np.arange(len(outcome)), outcome]
        return outcome if outside.classes is None else np.asarray(outside.classes)[outcome]

    def probabilities(self, X: Any, sensitive_features: Any = None) -> np.ndarray:
        """The stochastic model's probability of each class (in regression, member): `[rows, outcomes]`."""
        return self._probabilities(self._scores(X, sensitive_features)[0])

    def _decided(self, X: Any, group: Any, key: Any, problem: Problem) -> Decided:
        """For `certify`, which has groups and keys also where the model takes none."""
        outside = self._outside
        sensitive_features = group if outside.reads_groups else None
        predicted = self.predict(X, sensitive_features, None if self._rows.clustered else key)
        classes = outside.classes
        if classes is None and not outside.values:
            classes = range(self.probabilities(X, sensitive_features).shape[1])
        return Decided.of(predicted, classes, problem)

    def _by_hash(
        self, module: ByMember, X: Any, rows: np.ndarray, scores: Tensor, group: np.ndarray | None, key: Any
    ) -> np.ndarray:
        if key is None:
            blocks = [module.decisions(inputs, None) for inputs in self._rows.inputs(X, rows, scores, group)]
            return torch.cat(blocks).numpy() if blocks else rows
        if self._rows.clustered:
            raise DerandError("Only Hashing() without clusters hashes on a key. Leave key out.")
        by_key = module.replace(selector=module.selector.replace(clusters=Key()))
        return by_key.decisions(scores_alone(scores[rows]), keys_of(key, len(scores))[rows]).numpy()

    def _probabilities(self, scores: Tensor) -> np.ndarray:
        members = self._module.members
        shares = members.mass(members(members.project(scores_alone(scores))), self._module.weights) / RANGE
        return (torch.cat([1 - shares, shares], dim=1) if members.output.kind == "binary" else shares).numpy()

    def _scores(self, X: Any, sensitive_features: Any) -> tuple[Tensor, np.ndarray | None]:
        """What the members read, and the numbers that stand for the rows' groups in the hash."""
        outside = self._outside
        rows = raw.count(X)
        if outside.function is not None and sensitive_features is not None:
            columns = pd.DataFrame(raw.columns_in(sensitive_features, rows, "sensitive_features"))
            numbers = torch.cat(list(raw.matrices(columns, np.arange(rows)))).numpy()
            return torch.from_numpy(outside.scores(X, sensitive_features)), numbers
        group = outside.groups.index(sensitive_features, rows) if outside.groups else None
        return torch.from_numpy(outside.scores(X, group)), group
