"""The labels and groups that the caller of `certify` gave, numbered as the model numbers them."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import labelling, raw
from derand_torch.estimators.deciding import Decided
from derand_torch.estimators.numbering import class_indices, numbered
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of


class GivenColumns:
    """Numbers the columns that the caller gave, and adds the names that it meets to `levels`."""

    def __init__(self, decided: Decided, schema: Schema | None, levels: labelling.Levels) -> None:
        self._decided = decided
        self._schema = schema
        self._levels = levels

    def labels(self, column: np.ndarray, name: str) -> Tensor:
        decided = self._decided
        if self._is_numbered(column) or not (self._schema or decided.classes):
            return Labels.of(column).y
        if self._schema:
            return torch.from_numpy(self._schema.target.encode(pd.Series(column, name=name)))
        classes = self._levels["label"] if decided.is_numbered else decided.classes
        return class_indices(column, classes, name)

    def columns(self, problem: Problem, given: dict[str, np.ndarray]) -> labelling.Columns:
        """Those that the rates name. Unless one is called "group", the group is their intersection."""
        references = columns_of(problem)[2]
        sources = {name: [column] for name, column in given.items()}
        if together := [column for name, column in given.items() if name not in references]:
            sources.setdefault(GROUP, self._in_trained_order(given) or together)
        return {
            name: self.labels(sources[name][0], name)
            if name in references
            else self._groups(sources[name], name)
            for name in labelling.named_columns(problem)
            if name in sources
        }

    def _in_trained_order(self, given: dict[str, np.ndarray]) -> list[np.ndarray]:
        names = self._decided.group_columns
        return [given[name] for name in names] if set(names) <= set(given) else []

    def _groups(self, columns: list[np.ndarray], name: str) -> Tensor:
        if len(columns) == 1 and self._is_numbered(columns[0]):
            return Labels.of(columns[0]).y
        known = self._levels.get(name, [])
        if self._schema and name in self._schema.attributes:
            codes = torch.from_numpy(self._schema.attributes[name].encode(list(map(pd.Series, columns))))
            is_known = codes >= 0
        else:
            codes, self._levels[name] = numbered(columns, known)
            is_known = codes < len(known)
        if known and not is_known.any():
            if len(columns) == 1 and np.isin(columns[0], range(len(known))).all():
                self._levels[name] = known
                return torch.tensor(columns[0].astype(np.int64))
            first = " & ".join(raw.name_of(column[0]) for column in columns)
            raise DerandError(
                f"The model knows no {name} of these rows, such as {first!r}. {nearest(first, known)}"
            )
        labelling.warn_of_unseen(name, codes)
        return codes

    def _is_numbered(self, column: np.ndarray) -> bool:
        return self._decided.is_numbered and pd.Series(column).infer_objects().dtype.kind in "biuf"
