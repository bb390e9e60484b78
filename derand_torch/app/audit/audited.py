"""A file's rows beside their decisions: a certificate, periods, and the subgroups to search."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from derand_torch.app.audit.periods import Periods, periods_of
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError
from derand_torch.estimators.certifying import Audit
from derand_torch.guarantees.certificate import Data
from derand_torch.guarantees.statement import Statement
from derand_torch.guarantees.subgroups import Metric, Partition, Units
from derand_torch.progress import counted, stage
from derand_torch.rates.labels import HAS_LABEL, Labels
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.text import column_of, find_columns
from derand_torch.tables.values import to_levels, to_numbers

# A column of more numbers than that is cut into bands.
_BANDS = 5
_FEW_VALUES = 12


@dataclass(frozen=True)
class Audited:
    """A file's raw rows, and their audit. The `unsearched` columns form no subgroups."""

    path: Path
    frame: pd.DataFrame
    audit: Audit
    unsearched: list[str]

    @property
    def schema(self) -> Schema:
        return self.audit.schema

    @property
    def labels(self) -> Labels:
        return self.audit.labels

    @property
    def has_label(self) -> np.ndarray:
        marks = self.labels.attributes.get(HAS_LABEL)
        return np.ones(len(self.labels), bool) if marks is None else marks.numpy()

    @stage("Auditing")
    def statement(self, confidence: float) -> Statement:
        with self.path.open("rb") as file:
            data = Data(self.path.name, file_digest(file, "sha256").hexdigest())
        return self.audit.statement(confidence, "audit", data)

    def periods(self, name: str, confidence: float) -> Periods:
        column = column_of(self.frame, name)
        statements = {
            period: self.audit.of_part(torch.from_numpy(rows), confidence, "audit")
            for period, rows in counted("Auditing periods", periods_of(column).items())
        }
        return Periods(str(column.name), statements)

    def units(self) -> Units:
        weight, key = (
            None if each is None else each.numpy() for each in (self.labels.weight, self.labels.key)
        )
        return Units(weight, key, self.labels.times.numpy())

    def metrics(self, by_label: bool) -> list[Metric]:
        """With several heads, those of the first, which `derand predict` writes as the prediction."""
        y = self.labels.y.numpy()
        decided = self.audit.decided.decisions.view(len(self.labels), -1)[:, 0].numpy()
        parts = {"error rate": self.has_label}
        if self.schema.kind == "regression":
            if by_label:
                raise DerandError("--by-label needs classes, and this model is a regression. Leave it out.")
            loss = np.square(decided - y, dtype=float) * self.has_label
            name = "squared error" if loss.max() <= 1 else "squared error (capped at 1 a row)"
            return [Metric(name, loss.clip(max=1), *parts.values())]
        if by_label and self.schema.kind == "binary":
            parts |= {"false-negative rate": y == 1, "false-positive rate": y == 0}
        elif by_label:
            parts |= {f"error rate on {label!r}": y == code for code, label in enumerate(self.schema.classes)}
        return [Metric(name, decided != y, rows & self.has_label) for name, rows in parts.items()]

    def columns(self, priors: Mapping[str, float]) -> list[Partition]:
        times = self.labels.times.numpy()
        weights = dict(zip(find_columns(priors, self.frame.columns), priors.values(), strict=True))
        return [
            Partition(*_split(column, times), weights.get(name, 1.0))
            for name, column in self.frame.items()
            if name not in self.unsearched
        ]

    def groups(self) -> Partition | None:
        attribute = self.schema.attributes.get(GROUP)
        if attribute is None or GROUP not in self.labels.attributes:
            return None
        name = _shown(" & ".join(attribute.columns))
        return Partition(
            self.labels.attributes[GROUP].numpy(), [f"{name} is {v!r}" for v in attribute.levels]
        )


def _split(column: pd.Series, times: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's value or band, and what to call each. Missing cells are a value of their own."""
    name = _shown(str(column.name))
    values, is_date = _ordered(column)
    if values is None or len(np.unique(values[np.isfinite(values)])) <= _FEW_VALUES:
        levels = to_levels(column)
        codes = levels.codes.astype(np.int64)
        names = [f"is {level!r}" for level in levels.categories]
    else:
        present = values[np.isfinite(values)]
        edges = np.unique(_quantiles(present, times[np.isfinite(values)]))
        edges = np.unique(edges.clip(max=present[present < present.max()].max()))  # the top band has rows
        ends = [str(np.datetime64(int(edge), "D")) if is_date else f"{edge:.10g}" for edge in edges]
        above, upto = ("after", "up to") if is_date else ("above", "at most")
        middle = [f"is {above} {low} and {upto} {high}" for low, high in pairwise(ends)]
        names = [f"is {upto} {ends[0]}", *middle, f"is {above} {ends[-1]}"]
        codes = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
    return codes % (len(names) + 1), [f"{name} {each}" for each in (*names, "is missing")]


def _quantiles(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The edges of the bands, as if each value were repeated `times`."""
    order = values.argsort()
    ranks = (times.sum() - 1) * np.arange(1, _BANDS) // _BANDS
    return values[order][np.searchsorted(times[order].cumsum(), ranks, side="right")]


def _ordered(column: pd.Series) -> tuple[np.ndarray | None, bool]:
    """The column as numbers, and whether they are days. One that is in doubt is searched as text."""
    with suppress(DerandError):
        if (numbers := to_numbers(column)) is not None:
            return numbers, False
        days, unreadable = parse_dates(column)
        if not unreadable.any():
            return days, True
    return None, False


def _shown(name: str) -> str:
    """A header may hold control characters, which a terminal would obey."""
    return name if name.isprintable() else repr(name)
