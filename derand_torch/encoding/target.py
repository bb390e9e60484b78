"""The column to predict: the user's labels to tensors, and decisions back."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError, nearest
from derand_torch.tables.numerals import plainly
from derand_torch.tables.options import setting
from derand_torch.tables.text import cell, distinct, fold
from derand_torch.tables.values import (
    TRUTH,
    TRUTH_WORDS,
    finite,
    look_up,
    parse_numbers,
    to_levels,
    to_numbers,
    unreadable_words,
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

    @staticmethod
    def of(classes: Sequence[Any], column: str = "y") -> "Target":
        """For labels from Python, of which the last of two is the positive one. With none, a quantity."""
        kind = {0: "regression", 2: "binary"}.get(len(classes), "multiclass")
        return Target(column, kind, list(classes), {fold(label): code for code, label in enumerate(classes)})

    def encode(self, column: pd.Series) -> np.ndarray:
        if self.codes:
            return self.class_indices(column).astype(np.float32 if self.kind == "regression" else np.int64)
        scaled = (_quantities(column, (self.low, self.high)) - self.low) / (self.high - self.low)
        return scaled.astype(np.float32)

    def class_indices(self, column: pd.Series) -> np.ndarray:
        """A label is looked for as it is, and then as a file might spell it."""
        rows, cells = pd.factorize(column)
        exact = {label: code for code, label in enumerate(self.classes)}
        indices = np.array([*(exact.get(cell, -1) for cell in cells), -1], np.int64)[rows]
        if (indices >= 0).all():
            return indices

        codes = _synonyms(self.codes) | self.codes if len(self.classes) == 2 else self.codes
        indices = np.where(indices < 0, look_up(column, codes, missing=-2), indices)
        _require_values(column, indices == -2)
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
        return f"{len(self.classes)} classes: {listed(self.classes)}"


def fit_target(column: pd.Series, train: np.ndarray, kind: str | None, positive: object) -> Target:
    """Labels are gathered from all rows, a quantity's range from the `train` positions."""
    name = str(column.name)
    if kind not in (None, *KINDS):
        raise DerandError(f"dataset.kind={kind} is unknown. {nearest(kind, KINDS)}")
    if (blank := unlabelled(column)).any():
        raise DerandError(
            f"{cell(column, blank)}, but every row needs a label. "
            "To leave such rows out, set dataset.skip_unlabelled=true."
        )
    numbers = to_numbers(column)
    if numbers is not None:
        finite(column, (numbers, np.zeros(len(column), bool)), "number")
    if positive is None and kind in (None, "regression"):
        readings = pd.unique(parse_numbers(column)[0] if numbers is None else numbers)
        if len(readings) > FEW_NUMBERS or (kind == "regression" and numbers is not None):
            if numbers is not None and (gaps := np.isnan(numbers)).any():
                raise DerandError(
                    f"{cell(column, gaps)}, but every row needs a label. To leave such rows out, set "
                    f"{setting('missing', unreadable_words(column, gaps))} dataset.skip_unlabelled=true."
                )
            values = _quantities(column)[train]
            if values.min() == values.max():
                raise DerandError(f"Target {name!r} is {values[0]:g} in every training row. It has to vary.")
            return Target(name, "regression", low=float(values.min()), high=float(values.max()))

    labels = list(to_levels(column).categories)
    if len(labels) == 1:
        raise DerandError(f"Target {name!r} has the single class {labels[0]!r}. Training needs at least two.")
    if len(labels) > MAX_CLASSES:
        raise DerandError(
            f"Target {name!r} has {len(labels):,} classes and the limit is {MAX_CLASSES}. "
            "Check dataset.target, or set dataset.kind=regression for a quantity."
        )
    folded = [fold(label) for label in labels]
    one_pair = spell_yes_and_no(folded)
    if kind == "multiclass" or (kind is None and positive is None and len(labels) > 2 and not one_pair):
        return Target(name, "multiclass", _typed(labels), {label: code for code, label in enumerate(folded)})
    chosen = _positives(name, labels, positive)
    if one_pair:
        chosen = {label for label in folded if TRUTH[label] in {TRUTH[each] for each in chosen}}
    codes = {label: int(label in chosen) for label in folded}
    sides = [[label for label in labels if codes[fold(label)] == code] for code in (0, 1)]
    if not sides[0]:
        raise DerandError(f"dataset.positive lists every label of {name!r}. Leave the negative ones out.")
    if one_pair:
        sides = [[max(side, key=len)] for side in sides]
    return Target(name, kind or "binary", _binary_classes(*sides), codes)


def banded_target(column: pd.Series, kind: str | None, positive: object) -> Target:
    """The bands are the classes, in their order. Of two, the upper one is positive by default."""
    bands = list(column.cat.categories)
    if kind == "regression":
        raise DerandError(
            f"dataset.bands makes classes of {column.name!r}, but this run reads it as a quantity. "
            "Leave out its bands, or use a task for classes."
        )
    if positive is None and len(bands) == 2:
        positive = bands[1]
    target = fit_target(column, np.arange(len(column)), kind, positive)
    return replace(Target.of(bands, target.column), kind=target.kind) if target.kind != "binary" else target


def unlabelled(column: pd.Series) -> np.ndarray:
    return distinct(column)[0] < 0


def spell_yes_and_no(labels: Collection[str]) -> bool:
    """Whether the folded labels are two in several spellings. A letter counts beside its word or opposite."""
    company = {"y": ("yes", "n"), "n": ("no", "y"), "t": ("true", "f"), "f": ("false", "t")}
    return {TRUTH.get(label) for label in labels} == {0, 1} and all(
        any(other in labels for other in company[label]) for label in labels if label in company
    )


def _binary_classes(negatives: list[str], positives: list[str]) -> list:
    """What a decision is called."""
    if len(positives) > 1:
        return [" or ".join(negatives), " or ".join(positives)]
    *others, positive = _typed([*negatives, *positives])
    return [others[0] if len(others) == 1 else f"not {positives[0]}", positive]


def _synonyms(codes: dict[str, int]) -> dict[str, int]:
    """The class that 1, true or yes, and 0, false or no, stand for, unless the labels leave it in doubt."""
    if sorted(TRUTH.get(label, -1) for label in codes) == [0, 1]:
        classes = {TRUTH[label]: code for label, code in codes.items()}
        return {word: classes[truth] for word, truth in TRUTH.items()}
    return {} if any(TRUTH_WORDS.get(label, code) != code for label, code in codes.items()) else TRUTH_WORDS


def _positives(name: str, labels: list[str], positive: object) -> set[str]:
    """The folded labels that `positive`, one value or a list, refers to."""
    folded = [fold(label) for label in labels]
    if positive is None or positive == []:
        truths = [0 if label == "-1" else TRUTH.get(label, -1) for label in folded]
        if sorted(truths) == [0, 1] or spell_yes_and_no(folded):
            return {folded[truths.index(1)]}
        raise DerandError(
            f"Target {name!r} has the labels {listed(labels)}. Name the positive one: dataset.positive=... "
            "(--positive for audit, positive= in Python)."
        )
    if isinstance(positive, list | tuple):
        return {label for each in positive for label in _positives(name, labels, str(each))}
    (index,) = look_up(pd.Series([positive]), {label: index for index, label in enumerate(folded)})
    if index >= 0:
        return {folded[index]}
    # YAML reads `yes` as true, and a file may hold true as 1.
    alike = {label for label in folded if TRUTH.get(label, -1) == TRUTH.get(fold(positive))}
    if len(alike) == 1 or (alike and spell_yes_and_no(folded)):
        return alike
    raise DerandError(
        f"The positive label {positive!r} does not occur in {name!r}. {nearest(positive, labels)}"
    )


def _typed(labels: list[str]) -> list:
    if {fold(label) for label in labels} == {"false", "true"}:
        return [fold(label) == "true" for label in labels]
    for pattern, convert in ((r"-?[0-9]+", int), (r"-?[0-9]+(\.[0-9]+)?", float)):
        if all(re.fullmatch(pattern, label) and plainly(label) == label for label in labels):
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


def listed(labels: list) -> str:
    return ", ".join(map(repr, labels[:12])) + (", ..." if labels[12:] else "")
