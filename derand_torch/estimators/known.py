"""What is known of training rows, in the user's own values, as the numbers that rates count."""

import warnings
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.encoding.attributes import MISSING_LEVEL, Attribute
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.estimators import raw
from derand_torch.estimators.numbering import class_indices, require_weight
from derand_torch.kernels.output import Output
from derand_torch.rates.labels import Labels, check_labels
from derand_torch.rates.problem import Problem, columns_of
from derand_torch.tables.text import MISSING, fold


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
        attributes |= {name: class_indices(column, classes, name) for name, column in earlier.items()}
        in_rates = {"group"}.union(*columns_of(problem))  # other columns only form the intersections
        attributes = {name: codes for name, codes in attributes.items() if name in in_rates}
        labels = Labels.of(class_indices(y, classes, "y"), attributes, sample_weight=_weights(sample_weight))
        check_labels(labels, Output("multiclass", len(classes)), ())
        require_weight(labels)
        return Known(problem, labels, sources, found["group"][1] if columns else [])

    def schema(self, target: str, classes: list[Any]) -> Schema:
        """Without features yet. It names the labels and groups so that an audit finds them in a file."""
        attributes = {}
        for name, sources in self.sources.items():
            levels = self.problem.levels[name]
            if codes := _codes_in_files(levels):
                attributes[name] = Attribute(sources, levels, codes)
            else:  # `certify` then matches the names exactly
                warnings.warn(
                    f"Some values of {name!r} differ only in letter case, or spell a missing value such as "
                    "NA. Rename them if you will audit files, in which such values count as one.",
                    DerandWarning,
                    stacklevel=3,
                )
        kind = "binary" if len(classes) == 2 else "multiclass"
        label_codes = {fold(label): code for code, label in enumerate(classes)}
        references = columns_of(self.problem)[2]
        return Schema(Target(target, kind, classes, label_codes), [], attributes, references)


def positive_last(classes: list[Any], positive: Any) -> list[Any]:
    if positive is None:
        return classes
    if len(classes) != 2:
        raise DerandError(f"positive is for two classes, and there are {len(classes)}. Leave it out.")
    if positive not in classes:
        raise DerandError(f"positive={positive!r} is not a label. {nearest(positive, classes)}")
    return classes[::-1] if positive == classes[0] else classes


def _codes_in_files(levels: list[str]) -> dict[str, int] | None:
    """Each level's number by the name that it has in a file, or None if a file would merge some."""
    codes = {}
    for code, level in enumerate(levels):
        parts = level.split(" & ")
        if any(fold(part) in MISSING and fold(part) != "nan" for part in parts):
            return None
        codes[fold(" & ".join(MISSING_LEVEL if part == "nan" else part for part in parts))] = code
    return codes if len(codes) == len(levels) else None


def _weights(values: Any) -> Any:
    return values if values is None or isinstance(values, Tensor | list) else np.asarray(values)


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
