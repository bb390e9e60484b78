"""A deterministic module together with what it takes to use it on raw rows."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.problem import Problem
from derand_torch.tables.values import to_keys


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
        self.eval()

    @property
    def needs_key(self) -> bool:
        return any(isinstance(part, Key) for part in self.module.modules())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.module(*args, **kwargs)

    def encode(self, frame: Any, key: Any = None) -> tuple[Tensor, Tensor | None]:
        """The `x` and `key` that the module, or a graph exported from it, takes for these rows.

        A model with a schema reads both from a DataFrame's columns. Any other takes numbers, and `key`.
        """
        x, found = (
            self.schema.encode(frame) if self.schema else (_numbers(frame, self.module.members.row), None)
        )
        return x, found if key is None else keys_of(key, len(x))

    def predict(self, frame: Any, key: Any = None) -> np.ndarray:
        """Each row's decision in the user's labels: `[rows]`, or `[rows, heads]`."""
        x, key = self.encode(frame, key)
        return self._decode(self.module(x, key=key))

    def explain(self, frame: Any, key: Any = None) -> pd.DataFrame:
        """Each row's prediction, the member and cluster that decided, and what the ensemble would say."""
        x, key = self.encode(frame, key)
        table = self.table(x, key, explain=True)
        return table.set_axis(frame.index) if isinstance(frame, pd.DataFrame) else table

    def table(self, x: Tensor, key: Tensor | None, explain: bool) -> pd.DataFrame:
        """The columns that `derand predict` writes for encoded rows."""
        if not explain:
            return pd.DataFrame(_columns("prediction", self._decode(self.module(x, key=key))))
        decision, member, cluster, probability = self.module.explain(x, key=key)
        columns = _columns("prediction", self._decode(decision))
        columns |= {"member": member.numpy(), "cluster": cluster.numpy()}
        if self.module.members.output.kind == "regression":
            return pd.DataFrame(columns | {"ensemble_mean": self._decode(probability)})
        return pd.DataFrame(columns | _columns("probability", probability.numpy()))

    def _decode(self, decisions: Tensor) -> np.ndarray:
        if self.schema:
            return self.schema.decode(decisions)
        names = self.problem.levels.get("label") if self.problem else None
        if names and not decisions.is_floating_point():
            return np.array(names, object)[decisions.numpy()]
        return decisions.numpy()


def keys_of(ids: Any, rows: int) -> Tensor:
    """One int64 for each row's id, be it a number or text."""
    ids = np.asarray(ids).reshape(-1)
    if len(ids) != rows:
        raise DerandError(f"There are {rows} rows, but key has {len(ids)} values. Give one for each row.")
    return torch.tensor(
        ids.astype(np.int64) if ids.dtype.kind in "iu" else to_keys(pd.Series(ids, name="key"))
    )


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
