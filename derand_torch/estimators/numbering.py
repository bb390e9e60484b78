"""The user's labels and groups as numbers, by names that a model knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import raw
from derand_torch.rates.labels import Labels
from derand_torch.tables.text import fold


def numbered(columns: Sequence[np.ndarray], known: Sequence[Any]) -> tuple[Tensor, list[str]]:
    """Each row's index into the `known` names, and into those after them that only these rows have.

    >>> numbered([np.array(["male", "X"])], ["Female", "Male"])
    (tensor([1, 2]), ['Female', 'Male', 'X'])
    """
    rows, combinations = raw.factorize(columns)
    found = [" & ".join(parts) for parts in combinations]
    spellings = [raw.name_of(name) for name in known]
    index = {fold(name): code for code, name in enumerate(spellings)}
    index |= {name: code for code, name in enumerate(spellings)}
    codes = [index.get(name, index.get(fold(name))) for name in found]
    new = [name for name, code in zip(found, codes, strict=True) if code is None]
    codes = [
        len(known) + new.index(name) if code is None else code
        for name, code in zip(found, codes, strict=True)
    ]
    return torch.tensor(codes)[rows], [*map(str, known), *new]


def class_indices(column: np.ndarray, classes: Sequence[Any], name: str) -> Tensor:
    require_labels(column, name)
    rows, found = pd.factorize(column)
    by_name, names = numbered([found], classes)
    if unknown := names[len(classes) :]:
        hint = nearest(unknown[0], names[: len(classes)])
        raise DerandError(f"{name} holds {unknown[0]!r}, which is not a label of the model. {hint}")
    # `1` and `01` have one name, so a label is first looked for as it is.
    exact = {label: code for code, label in enumerate(classes)}
    codes = [exact.get(label, code) for label, code in zip(found, by_name.tolist(), strict=True)]
    return torch.tensor(codes)[rows]


def require_labels(column: np.ndarray, name: str = "y") -> None:
    if (missing := pd.isna(column)).any():
        raise DerandError(
            f"{name} has no label in row {int(missing.argmax())}. Fill it in or remove the row."
        )


def require_weight(labels: Labels) -> None:
    if labels.weight is not None and not labels.weight.any():
        raise DerandError("sample_weight is zero in every row, from row 0 on. Give some a weight above 0.")
