"""A deterministic module together with what it takes to use it on raw rows."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from derand_torch.distillation.one_cut import OneCut, not_one_cut
from derand_torch.encoding.intake import one_column
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.problem import Problem
from derand_torch.saving.reasons import contribution_table, reason_columns
from derand_torch.tables.text import find_columns
from derand_torch.tables.values import to_keys

_SCORE_DECIMALS = 8  # the last bits of a network's margin may differ between batches


class Model(nn.Module):
    """What `load` returns. Call it on tensors, as its `module` is called, or `predict` on raw rows."""

    def __init__(
        self,
        module: Deterministic,
        schema: Schema | None = None,
        problem: Problem | None = None,
        strategy: str | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.schema = schema
        self.problem = problem
        self.strategy = strategy
        self.checksum: str | None = None  # of the folder that it was loaded from
        self.eval()

    @property
    def needs_key(self) -> bool:
        return any(isinstance(part, Key) for part in self.module.modules())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.module(*args, **kwargs)

    def encode(self, frame: Any, key: Any = None) -> tuple[Tensor, Tensor | None]:
        """The `x` and `key` that the module, or a graph exported from it, takes for these rows.

        A model with a schema reads both from a DataFrame's columns, or from an array whose columns are
        `schema.inputs`, as SHAP passes rows. Any other takes numbers, and `key`.
        """
        x, found = (
            self.schema.encode(frame) if self.schema else (_numbers(frame, self.module.members.row), None)
        )
        return x, found if key is None else keys_of(key, len(x))

    def predict(self, frame: Any, key: Any = None) -> np.ndarray:
        """Each row's decision in the user's labels: `[rows]`, or `[rows, heads]`."""
        return self._decode(self.module.decisions(*self._inputs(frame, key)))

    def explain(self, frame: Any, key: Any = None) -> pd.DataFrame:
        """Each row's prediction, the member and cluster that decided, and what the ensemble would say."""
        return self.decide(frame, key, explain=True)

    def predict_score(self, frame: Any) -> np.ndarray:
        """The model's estimate that each row's label is positive. It is no share of the members' votes.

        A network's several arguments go in a tuple or a dict.
        """
        if self.schema or self.module.members.row:
            return self._score(self.encode(frame)[0])
        return self._score(*frame) if isinstance(frame, tuple) else self._score(frame)

    @property
    def decision_function(self) -> Callable[[Any], np.ndarray]:
        """Of a distilled model: each row's margin, which is above zero exactly if the row is accepted.

        Other models lack the attribute, since scikit-learn's metrics would prefer it to `predict_proba`.
        """
        if not isinstance(module := self.module, OneCut):
            raise AttributeError
        return lambda frame: module.margins(self.encode(frame)[0]).cpu().numpy()

    def __getattr__(self, name: str) -> Any:
        if name == "decision_function":
            raise AttributeError(not_one_cut(name))
        return super().__getattr__(name)

    def contributions(self, frame: Any) -> pd.DataFrame:
        """Of a distilled model: each column's part in each row's margin, and the baseline. They add up."""
        table = contribution_table(self.module, self.schema, self.encode(frame)[0])
        return table.set_axis(frame.index) if isinstance(frame, pd.DataFrame) else table

    def decide(
        self,
        frame: Any,
        key: Any = None,
        *,
        keep: str | Sequence[str] = (),
        score: bool = False,
        reasons: int = 0,
        explain: bool = False,
    ) -> pd.DataFrame:
        """The table that `derand predict` writes, given the flags of these names."""
        frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
        if not isinstance(frame, pd.DataFrame):
            if keep:
                raise DerandError("keep names columns, so the rows must be a pandas DataFrame.")
            return self.table(*self.encode(frame, key), explain, score, reasons)
        kept = find_columns([keep] if isinstance(keep, str) else keep, frame.columns)
        inputs = frame if self.schema else frame.drop(columns=kept)
        return beside(frame[kept], self.table(*self.encode(inputs, key), explain, score, reasons))

    def table(
        self, x: Tensor, key: Tensor | None, explain: bool, score: bool = False, reasons: int = 0
    ) -> pd.DataFrame:
        """The columns that `derand predict` adds for encoded rows."""
        decided = self.module.explain(x, key=key) if explain or reasons else None
        decision = self.module(x, key=key) if decided is None else decided.decision
        columns = _columns("prediction", self._decode(decision))
        if score:
            columns["score"] = self._score(x)
        if decided and reasons:
            columns |= reason_columns(self.module, self.schema, x, decided, reasons)
        if decided and explain:
            columns |= {"member": decided.member.numpy(), "cluster": decided.cluster.numpy()}
            if self.module.members.output.kind == "regression":
                columns["ensemble_mean"] = self._decode(decided.probability)
            else:
                columns |= _columns("probability", decided.probability.numpy())
        return pd.DataFrame(columns)

    # What scikit-learn's inspection tools ask of a fitted estimator. Loading does not import scikit-learn.

    @property
    def classes_(self) -> np.ndarray:
        """Sorted, as scikit-learn's metrics assume, so the positive label need not be the last."""
        return self._labels()[self._sorted()]

    def predict_proba(self, frame: Any) -> np.ndarray:
        """The estimated probability of each of `classes_`. The likeliest need not be the decision."""
        if not len(self._labels()):
            raise DerandError("A regression model has no classes to give probabilities of. Use predict.")
        return self._probabilities(frame)[:, self._sorted()]

    def score(self, frame: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, or in regression R². For the risk score of each row, see `predict_score`."""
        from sklearn.metrics import accuracy_score, r2_score

        measure = accuracy_score if len(self._labels()) else r2_score
        return float(measure(y, self.predict(frame), sample_weight=sample_weight))

    def fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """scikit-learn tells an estimator by this method."""
        raise DerandError("A loaded model cannot be fitted again. Train a new one.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

        kind = ClassifierMixin if len(self._labels()) else RegressorMixin
        return type("Like", (kind, BaseEstimator), {})().__sklearn_tags__()

    def _sorted(self) -> list[int]:
        labels = self._labels().tolist()
        return sorted(range(len(labels)), key=lambda index: (isinstance(labels[index], str), labels[index]))

    def _inputs(self, frame: Any, key: Any = None) -> tuple[Inputs, Tensor | None]:
        x, key = self.encode(frame, key)
        return Inputs((x,)), key

    def _score(self, *arguments: Any) -> np.ndarray:
        if (output := self.module.members.output).classes != 2:
            raise DerandError(
                f"A score is the probability of the positive label, and a {output.kind} model has no "
                "such label. Leave the score out, or train with dataset.positive=LABEL."
            )
        return self.module.predict_score(*arguments).cpu().numpy().round(_SCORE_DECIMALS)

    def _probabilities(self, frame: Any) -> np.ndarray:
        return self.module.label_probabilities(Inputs((self.encode(frame)[0],))).numpy()

    def _labels(self) -> np.ndarray:
        output = self.module.members.output
        return np.array([]) if output.kind == "regression" else self._decode(torch.arange(output.classes))

    def _decode(self, decisions: Tensor) -> np.ndarray:
        if self.schema:
            return self.schema.decode(decisions)
        names = self.problem.levels.get("label") if self.problem else None
        if names and not decisions.is_floating_point():
            return np.array(names, object)[decisions.numpy()]
        return decisions.numpy()


def keys_of(ids: Any, rows: int) -> Tensor:
    """One int64 for each row's id, be it a number or text."""
    column = one_column(ids, rows, "key")
    is_whole = column.dtype.kind in "iu" and not column.hasnans
    return torch.tensor(column.to_numpy().astype(np.int64) if is_whole else to_keys(column))


def beside(kept: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """The user's own columns, and then those of `table` for the same rows."""
    joined = pd.concat([kept, table.set_axis(kept.index)], axis=1)
    if len(twice := joined.columns[joined.columns.duplicated()]):
        raise DerandError(
            f"The output would have two columns named {twice[0]!r}. Rename the one that you keep."
        )
    return joined


def _columns(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """With several heads, `name` is the first head's, and each head has a numbered column too."""
    if values.ndim == 1:
        return {name: values}
    return {name: values[:, 0]} | {f"{name}_{head}": column for head, column in enumerate(values.T)}


def _numbers(rows: Any, row: dict[str, Any] | None) -> Tensor:
    if row is None:
        raise DerandError("This model takes several inputs or a dict. Call it as you called your module.")
    try:
        values = np.asarray(rows.detach().cpu() if isinstance(rows, Tensor) else rows)
        x = torch.from_numpy(values.astype(np.int64 if values.dtype.kind in "iu" else np.float64))
    except (TypeError, ValueError) as error:
        raise DerandError(
            f"This model was saved without a feature encoding, so it takes numbers only ({error})."
        ) from None
    # Sequences and images may vary in size, but a table's width is fixed.
    is_table = row["floating"] and len(row["shape"]) == 1
    if x.ndim != 1 + len(row["shape"]) or (is_table and x.shape[1] != row["shape"][0]):
        raise DerandError(
            f"The model takes rows of shape {row['shape']}, but got a batch of {list(x.shape)}."
        )
    if len(wrong := (~x.float().isfinite()).nonzero()):
        first = rows.index[int(wrong[0, 0])] if isinstance(rows, pd.DataFrame) else int(wrong[0, 0])
        raise DerandError(f"Row {first} (counted from 0) holds a NaN or infinite value. Fill it in.")
    return x.float() if row["floating"] else x.long()
