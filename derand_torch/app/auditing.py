"""Turns a saved model and a labelled file into a certificate and the subgroups to search."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.certificate import Certificate, certify_measured
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.subgroups import Metric, Partition
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, from_json, to_json
from derand_torch.saving.chunks import encoded_chunks
from derand_torch.saving.model import Model
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.options import ReadOptions
from derand_torch.tables.text import find_columns
from derand_torch.tables.values import to_levels, to_numbers

# A column of more numbers than that is cut into bands.
_BANDS = 5
_FEW_VALUES = 12


@dataclass(frozen=True)
class Audited:
    """A file's raw rows, with their labels and the model's decisions."""

    model: Model
    schema: Schema
    frame: pd.DataFrame
    labels: Labels
    decisions: Tensor

    @staticmethod
    def read(model: Model, path: str, options: ReadOptions) -> "Audited":
        if (schema := model.schema) is None:
            raise DerandError(
                "This model was saved without a feature encoding, so it does not know the label's column. "
                "Audit a model that `derand train` saved."
            )
        if not (frames := [frame for frame in schema.read(path, options) if len(frame)]):
            raise DerandError(f"{path} has no rows to audit.")
        labels = [Labels(*schema.labelled(frame)) for frame in frames]
        decisions = [model(x, key=key) for x, key in encoded_chunks(model, path, options)]
        whole = pd.concat(frames)
        whole.attrs = frames[0].attrs
        return Audited(model, schema, whole, Labels.join(labels), torch.cat(decisions))

    def certificate(self, confidence: float) -> Certificate:
        module = self.model.module
        name = self.model.strategy or "model"
        for column, codes in self.labels.attributes.items():
            if unseen := int((codes < 0).sum()):
                message = f"{unseen:,} rows have a {column} that training did not see. No gap covers them."
                warnings.warn(message, DerandWarning, stacklevel=2)
        compiled = CompiledProblem(self._problem(), module.members.output, self.labels)
        return certify_measured(name, Measured(compiled, self.decisions, self.labels), confidence, "audit")

    def metrics(self, by_label: bool) -> list[Metric]:
        """With several heads, those of the first, which `derand predict` writes as the prediction."""
        y = self.labels.y.numpy()
        decided = self.decisions.view(len(self.labels), -1)[:, 0].numpy()
        parts = {"error rate": np.ones(len(y), bool)}
        if self.schema.kind == "regression":
            if by_label:
                raise DerandError("--by-label needs classes, and this model is a regression. Leave it out.")
            return [Metric("squared error", np.square(decided.clip(0, 1) - y, dtype=float), *parts.values())]
        if by_label and self.schema.kind == "binary":
            parts |= {"false-negative rate": y == 1, "false-positive rate": y == 0}
        elif by_label:
            parts |= {f"error rate on {label!r}": y == code for code, label in enumerate(self.schema.classes)}
        return [Metric(name, decided != y, rows) for name, rows in parts.items()]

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
        if (attribute := self.schema.attributes.get(GROUP)) is None:
            return None
        name = _shown(" & ".join(attribute.columns))
        return Partition(
            self.labels.attributes[GROUP].numpy(), [f"{name} is {v!r}" for v in attribute.levels]
        )

    def _problem(self) -> Problem:
        output = self.model.module.members.output
        head = 0 if output.kind == "binary" and output.width > 1 else None
        plain = Problem(objective=squared_error() if output.kind == "regression" else error(head=head))
        stored = to_json(self.model.problem or plain)
        return from_json(stored | {"levels": self.schema.levels | stored["levels"]})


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
