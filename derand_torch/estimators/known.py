"""What is known of training rows, in the user's own values, as the numbers that rates count."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import raw
from derand_torch.kernels.output import Output
from derand_torch.rates.labels import Labels, check_labels
from derand_torch.rates.problem import Problem, columns_of


@dataclass(frozen=True)
class Known:
    """The rows' labels, groups and weights.

    Attributes:
        problem: A copy that has names for the numbered values.
        sources: For each column that a rate may name, the user's columns whose intersection it is.
        groups: Each group's values in its source columns.
    """

    problem: Problem
    labels: Labels
    sources: dict[str, list[str]]
    groups: list[tuple[str, ...]]

    @staticmethod
    def of(
        problem: Problem, y: np.ndarray, classes: list[Any], group: Any, argument: str, sample_weight: Any
    ) -> "Known":
        """`group` is one column or several, which the user passed as `argument`."""
        columns = {} if group is None else raw.columns_in(group, len(y), argument)
        earlier = {name: columns.pop(name) for name in columns_of(problem)[2] if name in columns}
        sources = {name: [name] for name in columns}
        if columns:
            sources.setdefault("group", list(columns))
        found = {name: raw.factorize([columns[part] for part in parts]) for name, parts in sources.items()}
        problem, attributes = _numbered(problem, found)
        attributes |= {name: _class_of(column, classes, name) for name, column in earlier.items()}
        in_rates = {"group"}.union(*columns_of(problem))  # other columns only form the intersections
        attributes = {name: codes for name, codes in attributes.items() if name in in_rates}
        labels = Labels.of(_class_of(y, classes, "y"), attributes, sample_weight=_weights(sample_weight))
        check_labels(labels, Output("multiclass", len(classes)), ())
        if labels.weight is not None and not labels.weight.any():
            raise DerandError(
                "sample_weight is zero in every row, from row 0 on. Give some a weight above 0."
            )
        return Known(problem, labels, sources, found["group"][1] if columns else [])


def require_labels(y: np.ndarray) -> None:
    if (missing := pd.isna(y)).any():
        raise DerandError(f"y has no label in row {int(missing.argmax())}. Fill it in or remove the row.")


def positive_last(classes: list[Any], positive: Any) -> list[Any]:
    if positive is None:
        return classes
    if len(classes) != 2:
        raise DerandError(f"positive is for two classes, and there are {len(classes)}. Leave it out.")
    if positive not in classes:
        raise DerandError(f"positive={positive!r} is not a label. {nearest(positive, classes)}")
    return classes[::-1] if positive == classes[0] else classes


def _weights(values: Any) -> Any:
    return values if values is None or isinstance(values, Tensor | list) else np.asarray(values)


def _class_of(column: np.ndarray, classes: list[Any], name: str) -> Tensor:
    codes, found = pd.factorize(column, use_na_sentinel=False)
    known = [raw.name_of(label) for label in classes]
    for label in found:
        if raw.name_of(label) not in known:
            raise DerandError(
                f"{name} holds {raw.name_of(label)!r}, which is not a label. {nearest(label, known)}"
            )
    # `1` and `01` have one name, so a label is first looked for as it is.
    places = [classes.index(each) if each in classes else known.index(raw.name_of(each)) for each in found]
    return torch.tensor(places)[codes]


def _numbered(
    problem: Problem, found: dict[str, tuple[np.ndarray, list[tuple[str, ...]]]]
) -> tuple[Problem, dict[str, Tensor]]:
    """The columns as numbers, and a copy of the problem that knows their names."""
    problem = copy(problem)
    attributes = {}
    for column, (codes, combinations) in found.items():
        names = [" & ".join(parts) for parts in combinations]
        stated = {str(code): name for code, name in enumerate(problem.levels.get(column, []))}
        if set(names) <= set(stated) and not set(names) <= set(stated.values()):  # numbered already
            names = [stated[name] for name in names]
        problem.levels = problem.levels | {column: names}
        attributes[column] = torch.from_numpy(codes)
    return problem, attributes
