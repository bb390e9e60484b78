"""A stochastic model from outside torch, with its coin replaced by one of the strategies."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.attributes import Attribute
from derand_torch.encoding.intake import columns_in, count_rows, require_same_order
from derand_torch.encoding.labelling import groups_of_rows
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.estimators.deciding import Decided
from derand_torch.estimators.hashed_rows import HashedRows, matrices, scores_alone
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import ByMember, Deterministic, Vote
from derand_torch.kernels.hashing import RANGE, fingerprint
from derand_torch.rates.levels import MISSING_LEVEL
from derand_torch.rates.problem import Problem
from derand_torch.saving.model import keys_of
from derand_torch.strategies.base import Strategy
from derand_torch.tables.text import fold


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
    groups: Attribute | None = None
    columns: Sequence[Any] | None = None
    function: Callable[..., Any] | None = None

    @property
    def reads_groups(self) -> bool:
        if self.function is None:
            return self.groups is not None
        return "sensitive_features" in inspect.signature(self.function).parameters


class Groups:
    """What older pickles hold in place of an `Attribute`, which it turns into."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = state["spellings"]
        codes = {
            " & ".join(MISSING_LEVEL if part == "nan" else part for part in own): parts[own] for own in parts
        }
        levels = dict(sorted((code, name) for name, code in codes.items())).values()
        self.__class__ = Attribute  # type: ignore[assignment]
        vars(self).update(columns=list(state["columns"]), levels=list(levels))
        vars(self).update(codes={fold(name): code for name, code in codes.items()})


class StableModel:
    """Gives a row the same decision every time, alone or in any batch, and keeps the ensemble's rates."""

    _schema: Schema | None = None  # the names of its labels and groups, if it was fitted to some

    def __init__(
        self,
        outside: Outside,
        strategy: Strategy,
        rows: HashedRows,
        module: Deterministic,
        problem: Problem | None = None,
        schema: Schema | None = None,
    ) -> None:
        self._schema = schema
        self.strategy = strategy
        self._problem = problem
        self._outside = outside
        self._rows = rows
        self._module = module

    def predict(self, X: Any, sensitive_features: Any = None, key: Any = None) -> np.ndarray:
        """One decision a row. With `key`, such as customer ids, `Hashing` hashes that in place of the row."""
        outside = self._outside
        if not count_rows(X):
            return np.array([] if outside.classes is None else outside.classes)[:0]
        require_same_order(X=X, sensitive_features=sensitive_features, key=key)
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
        decided = Decided.of_predictions(predicted, classes, problem)
        if self._schema is None:
            return decided
        fingerprints = fingerprint([self._scores(X, sensitive_features)[0]])
        return replace(decided, schema=self._schema, fingerprints=fingerprints, origin=self._module.origin)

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
        rows = count_rows(X)
        if outside.function is not None and sensitive_features is not None:
            columns = pd.DataFrame(columns_in(sensitive_features, rows, "sensitive_features"))
            numbers = torch.cat(list(matrices(columns, np.arange(rows)))).numpy()
            return torch.from_numpy(outside.scores(X, sensitive_features)), numbers
        group = groups_of_rows(outside.groups, sensitive_features, rows) if outside.groups else None
        return torch.from_numpy(outside.scores(X, group)), group


def numbers_in(result: Any, rows: int) -> np.ndarray:
    """What a user's function returned for `rows` rows, as float64 `[rows, width]`."""
    values = np.array(
        result.detach().cpu().numpy() if isinstance(result, Tensor) else result, np.float64, ndmin=1
    )
    if len(values) != rows or values.ndim > 2:
        raise DerandError(
            f"The model gave shape {list(values.shape)} for {rows} rows. It must answer each row."
        )
    return values.reshape(rows, -1)
