"""Turns a saved model and a file into a certificate and the subgroups to search."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from derand_torch.app.audit.periods import Periods, periods_of
from derand_torch.encoding import labelling
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError
from derand_torch.estimators.certifying import Audit, needs_labels_throughout
from derand_torch.estimators.deciding import Decided
from derand_torch.guarantees.certificate import Data
from derand_torch.guarantees.statement import Statement
from derand_torch.guarantees.subgroups import Metric, Partition, Units
from derand_torch.kernels.inputs import Inputs
from derand_torch.progress import counted, stage
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.labels import HAS_LABEL, Labels
from derand_torch.rates.problem import Problem, is_regression, named_columns
from derand_torch.saving.chunks import encoded_chunks
from derand_torch.saving.model import Model
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.options import ReadOptions
from derand_torch.tables.text import column_of, find_columns
from derand_torch.tables.values import to_levels, to_numbers

# A column of more numbers than that is cut into bands.
_BANDS = 5
_FEW_VALUES = 12


@dataclass(frozen=True)
class Audited:
    """A file's raw rows, and their audit."""

    path: Path
    frame: pd.DataFrame
    audit: Audit

    @staticmethod
    @stage("Reading and deciding the rows")
    def read(model: Model, path: str, options: ReadOptions, constraints: Sequence[str] = ()) -> "Audited":
        """`constraints` take the place of those that the model was trained with."""
        if (schema := model.schema) is None:
            raise DerandError(
                "This model was saved without a feature encoding, so it does not know the label's column. "
                "Audit a model that `derand train` saved, or call dr.certify."
            )
        problem = _problem(model, constraints)
        frames = list(schema.read(path, options, labelled=True))
        frame = pd.concat(frames)
        frame.attrs = frames[0].attrs

        y = labelling.labels_in(schema, frame)
        if y is None and needs_labels_throughout(problem):
            raise DerandError(
                f"The table has no column {schema.label_inputs[0]!r}. Add the labels, or check a constraint "
                "that needs none, such as demographic_parity(0.05)."
            )
        names = set(named_columns(problem))
        if labelling.has_columns(frame, list(map(schema.raw_column, schema.parts_of(GROUP)))):
            names |= schema.attributes.keys() & {GROUP}  # for the search
        sources = labelling.sources_in(schema, frame, sorted(names))

        chunks = encoded_chunks(model, path, options, labelled=True)
        decided = Decided.join([Decided.of_model(model, Inputs((x,)), key) for x, key in chunks])
        audit = Audit.of(decided, problem, y, sources, schema.weights(frame), to_levels)
        return Audited(Path(path).expanduser(), frame, audit)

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
        return Units(weight, key)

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
        """Every column but the label's."""
        (target,) = find_columns(self.schema.label_inputs[:1], self.frame.columns)
        weights = dict(zip(find_columns(priors, self.frame.columns), priors.values(), strict=True))
        return [
            Partition(*_split(column), weights.get(name, 1.0))
            for name, column in self.frame.items()
            if name != target
        ]

    def groups(self) -> Partition | None:
        attribute = self.schema.attributes.get(GROUP)
        if attribute is None or GROUP not in self.labels.attributes:
            return None
        name = _shown(" & ".join(attribute.columns))
        return Partition(
            self.labels.attributes[GROUP].numpy(), [f"{name} is {v!r}" for v in attribute.levels]
        )


def _problem(model: Model, constraints: Sequence[str]) -> Problem:
    output = model.module.members.output
    head = 0 if output.kind == "binary" and output.width > 1 else None
    plain = Problem(objective=squared_error() if output.kind == "regression" else error(head=head))
    trained = model.problem or plain
    if not constraints:
        return trained
    asked = Problem(
        constraints, objective=trained.objective, maximize=trained.maximize, levels=trained.levels
    )
    if not asked.constraints:
        raise DerandError("--constraint is empty. Write one such as 'gap(tpr()) <= 0.05'.")
    for constraint in asked.constraints:
        if any(rate.definition.regression != is_regression(trained) for rate in constraint.excess.leaves()):
            raise DerandError(
                f"{constraint} does not fit this model, which is {output.kind}. Use squared_error() and "
                "share() for a regression, and the other rates for classes."
            )
    return asked


def _split(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's value or band, and what to call each. Missing cells are a value of their own."""
    name = _shown(str(column.name))
    values, is_date = _ordered(column)
    if values is None or len(np.unique(values[np.isfinite(values)])) <= _FEW_VALUES:
        levels = to_levels(column)
        codes = levels.codes.astype(np.int64)
        names = [f"is {level!r}" for level in levels.categories]
    else:
        present = values[np.isfinite(values)]
        edges = np.unique(np.quantile(present, np.arange(1, _BANDS) / _BANDS, method="lower"))
        edges = np.unique(edges.clip(max=present[present < present.max()].max()))  # the top band has rows
        ends = [str(np.datetime64(int(edge), "D")) if is_date else f"{edge:.10g}" for edge in edges]
        above, upto = ("after", "up to") if is_date else ("above", "at most")
        middle = [f"is {above} {low} and {upto} {high}" for low, high in pairwise(ends)]
        names = [f"is {upto} {ends[0]}", *middle, f"is {above} {ends[-1]}"]
        codes = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
    return codes % (len(names) + 1), [f"{name} {each}" for each in (*names, "is missing")]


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
