"""Targets and groups that are computed from a raw column."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from derand_torch.tables.text import column_of, fold
from derand_torch.tables.values import look_up, numbers_in


@dataclass(frozen=True)
class Derived:
    """A rule with its arguments, plain enough to be saved with a model.

    A rule that asks a question answers with one of `labels`: no, then yes. The rule "bands" has a label for
    each band, and a value on an edge is in the upper one.
    """

    column: str
    rule: Literal["copy", "clip", "bands", "above", "above_percentile", "equals", "mentions"]
    arguments: list = field(default_factory=list)
    labels: list = field(default_factory=lambda: [0, 1])

    def fit(self, train: pd.DataFrame) -> Self:
        if self.rule != "above_percentile":
            return self
        edge = np.nanpercentile(numbers_in(column_of(train, self.column)), self.arguments[0])
        return replace(self, rule="above", arguments=[float(edge)])

    def apply(self, frame: pd.DataFrame) -> pd.Series:
        column = column_of(frame, self.column)
        if self.rule == "copy":
            return column
        if self.rule == "clip":
            return pd.Series(numbers_in(column).clip(*self.arguments), column.index)
        if self.rule == "bands":
            values = numbers_in(column)
            # As a float32, 0.7 is just below the edge 0.7.
            edges = np.array(self.arguments, "f" if str(column.dtype).lower() == "float32" else "d")
            answers = np.where(np.isnan(values), -1, np.searchsorted(edges, values, "right"))
        elif self.rule == "above":
            values = numbers_in(column)
            answers = np.where(np.isnan(values), -1, values > self.arguments[0])
        elif self.rule == "equals":
            answers = look_up(column, {fold(self.arguments[0]): 1}).clip(min=0)
        else:
            words = re.compile(rf"\b(?:{'|'.join(map(re.escape, self.arguments))})s?\b")
            answers = np.array([bool(words.search(str(text).lower())) for text in column], int)
        return pd.Series(pd.Categorical.from_codes(answers, self.labels), column.index)


def banded(derived: dict[str, Derived]) -> dict[str, Derived]:
    return {name: rule for name, rule in derived.items() if rule.rule == "bands"}


def label_column(frame: pd.DataFrame, name: str, derived: dict[str, Derived]) -> pd.Series:
    """A target or attribute column, computed if it is derived."""
    return derived[name].apply(frame).rename(name) if name in derived else column_of(frame, name)
