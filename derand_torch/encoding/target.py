"""The column to predict: the user's labels to tensors, and decisions back."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError, nearest
from derand_torch.tables.text import cell, fold
from derand_torch.tables.values import (
    TRUTH,
    TRUTH_WORDS,
    finite,
    look_up,
    parse_numbers,
    to_levels,
    to_numbers,
)

KINDS = ("binary", "multiclass", "regression")
MAX_CLASSES = 256
FEW_NUMBERS = 20  # a numeric target with more distinct values is a quantity


@dataclass
class Target:
    column: str
    kind: str
    classes: list = field(default_factory=list)
    codes: dict[str, int] = field(default_factory=dict)  # folded label to class; empty for a quantity
    low: float = 0.0
    high: float = 1.0

    def encode(self, column: pd.Series) -> np.ndarray:
        if self.codes:
            return self.class_indices(column).astype(np.float32 if self.kind == "regression" else np.int64)
        scaled = (_quantities(column, (self.low, self.high)) - self.low) / (self.high - self.low)
        return scaled.astype(np.float32)

    def class_indices(self, column: pd.Series) -> np.ndarray:
        levels = to_levels(column)
        _require_values(column, levels.isna())
        codes = self.codes
        if len(self.classes) == 2:
            codes = _synonyms(codes) | codes
        indices = look_up(levels, codes)
        if (unknown := indices < 0).any():
            hint = nearest(column.iloc[unknown.argmax()], self.classes)
            raise DerandError(f"{cell(column, unknown)}, which is no label of {self.column!r}. {hint}")
        return indices

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        if self.kind == "regression":
            return self.low + decisions.astype(np.float64) * (self.high - self.low)
        textual = any(isinstance(label, str) for label in self.classes)
        return np.array(self.classes, object if textual else None)[decisions.astype(np.int64)]

    def describe(self) -> str:
        if self.kind == "regression":
            return f"regression from {self.low:g} to {self.high:g}"
        if self.kind == "binary":
            return f"binary: {self.classes[1]!r} is positive, {self.classes[0]!r} negative"
        return f"{len(self.classes)} classes: {_listed(self.classes)}"


def fit_target(column: pd.Series, train: np.ndarray, kind: str | None, positive: object) -> Target:
    """Labels are gathered from all rows, a quantity's range from the `train` positions."""
    name = str(column.name)
    if kind not in (None, *KINDS):
        raise DerandError(f"dataset.kind={kind} is unknown. {nearest(kind, KINDS)}")
    numbers = to_numbers(column)
    if numbers is not None:
        finite(column, (numbers, np.zeros(len(column), bool)), "number")
    if positive is None and kind in (None, "regression"):
        readings = pd.unique(parse_numbers(column)[0] if numbers is None else numbers)
        if len(readings) > FEW_NUMBERS or (kind == "regression" and numbers is not None):
            values = _quantities(column)[train]
            if values.min() == values.max():
                raise DerandError(f"Target {name!r} is {values[0]:g} in every training row. It has to vary.")
            return Target(name, "regression", low=float(values.min()), high=float(values.max()))

    levels = to_levels(column)
    _require_values(column, levels.isna())
    labels = list(levels.categories)
    if len(labels) == 1:
        raise DerandError(f"Target {name!r} has the single class {labels[0]!r}. Training needs at least two.")
    if len(labels) > MAX_CLASSES:
        raise DerandError(
            f"Target {name!r} has {len(labels):,} classes and the limit is {MAX_CLASSES}. "
            "Check dataset.target, or set dataset.kind=regression for a quantity."
        )
    classes = _typed(labels)
    folded = [fold(label) for label in labels]
    if kind == "multiclass" or (kind is None and positive is None and len(labels) > 2):
        return Target(name, "multiclass", classes, {label: code for code, label in enumerate(folded)})
    chosen = _positive(name, labels, positive)
    negative = classes[1 - chosen] if len(labels) == 2 else f"not {labels[chosen]}"
    codes = {label: int(code == chosen) for code, label in enumerate(folded)}
    return Target(name, kind or "binary", [negative, classes[chosen]], codes)


def _synonyms(codes: dict[str, int]) -> dict[str, int]:
    """The class that 1, true or yes, and 0, false or no, stand for, unless the labels leave it in doubt."""
    if sorted(TRUTH.get(label, -1) for label in codes) == [0, 1]:
        classes = {TRUTH[label]: code for label, code in codes.items()}
        return {word: classes[truth] for word, truth in TRUTH.items()}
    return {} if any(TRUTH_WORDS.get(label, code) != code for label, code in codes.items()) else TRUTH_WORDS


def _positive(name: str, labels: list[str], positive: object) -> int:
    folded = [fold(label) for label in labels]
    if positive is None:
        truths = [0 if label == "-1" else TRUTH.get(label, -1) for label in folded]
        if sorted(truths) == [0, 1]:
            return truths.index(1)
        raise DerandError(
            f"Target {name!r} has the labels {_listed(labels)}. Name the positive one: dataset.positive=..."
        )
    wanted = fold(to_levels(pd.Series([positive]))[0])
    if wanted in folded:
        return folded.index(wanted)
    # YAML reads `yes` as true, and a file may hold true as 1.
    alike = [index for index, label in enumerate(folded) if TRUTH.get(label, -1) == TRUTH.get(wanted)]
    if len(alike) == 1:
        return alike[0]
    raise DerandError(
        f"dataset.positive={positive!r} does not occur in {name!r}. {nearest(positive, labels)}"
    )


def _typed(labels: list[str]) -> list:
    if {fold(label) for label in labels} == {"false", "true"}:
        return [fold(label) == "true" for label in labels]
    for pattern, convert in ((r"-?[0-9]+", int), (r"-?[0-9]+(\.[0-9]+)?", float)):
        if all(re.fullmatch(pattern, label) for label in labels):
            return [convert(label) for label in labels]
    return labels


def _quantities(column: pd.Series, span: tuple[float, float] | None = None) -> np.ndarray:
    values = finite(column, parse_numbers(column, span), "number")
    _require_values(column, np.isnan(values))
    return values


def _require_values(column: pd.Series, missing: np.ndarray) -> None:
    if missing.any():
        raise DerandError(
            f"{cell(column, missing)}, but every row needs a label. Fill it in or remove the row."
        )


def _listed(labels: list) -> str:
    return ", ".join(map(repr, labels[:12])) + (", ..." if labels[12:] else "")
