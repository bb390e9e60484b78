"""`certify`: what some rows prove about any of our models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError, nearest
from derand_torch.estimators import labelling, raw
from derand_torch.estimators.deciding import Decided, decide, plain
from derand_torch.guarantees.certificate import Data, certify_measured
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.provenance import digest_of, noting_reuse
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.hashing import fingerprint
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of, is_regression
from derand_torch.saving.model import Model


def certify(
    model: Any,
    x: Any,
    y: Any = None,
    group: Any = None,
    *,
    problem: Problem | None = None,
    sample_weight: Any = None,
    key: Any = None,
    confidence: float = 0.95,
) -> Statement:
    """Check a model's constraints on rows that it was neither trained nor chosen on.

    Args:
        model: One of `Derandomize`'s models, a loaded model, a `Classifier`, or a `from_*` wrapper.
        x: What the model takes. A tuple is a module's several arguments.
        y: The labels. Constraints that use none need none.
        group: Each row's group, or a dict or DataFrame of the columns that the rates name. A model that
            `derand train` saved finds its labels, groups, weights and keys in a DataFrame `x` by itself.
        problem: The constraints; by default those that the model was saved or fitted with.
        key: Ids. Rows that share one are not taken to be independent.
    """
    own = model.problem if isinstance(model, Model) else getattr(model, "problem_", None)
    problem = problem or own
    if not isinstance(problem, Problem):
        raise DerandError("Say what to certify, as in problem=dr.Problem(dr.equalized_odds(0.05)).")
    group = plain(group)
    if isinstance(group, Mapping) and "sample_weight" in group:
        group = dict(group)
        sample_weight = group.pop("sample_weight")
    decided = decide(model, x, group, key, problem)
    rows = len(decided.decisions)
    if not rows:
        raise DerandError("There are no rows to certify on.")
    if is_regression(problem) != (decided.output.kind == "regression"):
        raise DerandError(
            "squared_error() and share() are for a regression and the other rates for classes, "
            f"and this model is {decided.output.kind}. Give it a problem of its kind."
        )

    schema = model.schema if isinstance(model, Model) else None
    frame = x if schema and isinstance(x, pd.DataFrame) else None
    levels = (own.levels if own else {}) | problem.levels | (schema.levels if schema else {})
    for name in ("label", *columns_of(problem)[2]) if decided.classes else ():
        levels.setdefault(name, [str(label) for label in decided.classes])
    attribute = schema.attributes.get(GROUP) if schema else None
    trained = attribute.columns if attribute else getattr(model, "sensitive_names_in_", [])
    reader = _Reader(decided, schema, levels, trained)
    target = None if y is None else reader.labels(_one_column(y, rows), "y")
    columns = reader.columns(problem, {} if group is None else raw.columns_in(group, rows, "group"))
    if schema and frame is not None:
        target = labelling.target_in(schema, frame, problem) if target is None else target
        others = [name for name in labelling.named_columns(problem) if name not in columns]
        found, their_levels = labelling.columns_in(schema, frame, problem, others)
        columns |= found
        levels |= their_levels
        sample_weight = schema.weights(frame) if sample_weight is None else sample_weight
    if target is None and not labelling.can_do_without_labels(problem):
        raise DerandError("This problem's rates compare decisions with labels. Pass them as y.")

    labels = Labels.of(torch.zeros(rows) if target is None else target, columns, decided.key, sample_weight)
    compiled = CompiledProblem(labelling.with_levels(problem, levels), decided.output, labels)
    if labels.weight is not None and not labels.weight.any():
        raise DerandError("sample_weight is 0 in every row. Give some a weight above 0.")
    measured = Measured(compiled, decided.decisions, labels, labelled=target is not None)
    name = (model.strategy if isinstance(model, Model) else None) or "model"
    certificate = certify_measured(name, measured, confidence, "given")
    certificate = replace(certificate, data=Data(digest=_digest(decided.decisions, labels)))
    if decided.features is not None:
        certificate = noting_reuse(certificate, model.module.origin, fingerprint([decided.features]))
    return Statement(certificate.naming({name: getattr(model, "checksum", None)}))


class _Reader:
    """Numbers the columns that the caller gave, and adds the names that it meets to `levels`."""

    def __init__(
        self, decided: Decided, schema: Schema | None, levels: labelling.Levels, trained: list[str]
    ) -> None:
        """`trained` are the columns that formed the group in training, if they are known."""
        self._trained = trained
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
        return labelling.class_indices(column, classes, name)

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
        return [given[name] for name in self._trained] if set(self._trained) <= set(given) else []

    def _groups(self, columns: list[np.ndarray], name: str) -> Tensor:
        if len(columns) == 1 and self._is_numbered(columns[0]):
            return Labels.of(columns[0]).y
        known = self._levels.get(name, [])
        if self._schema and name in self._schema.attributes:
            codes = torch.from_numpy(self._schema.attributes[name].encode(list(map(pd.Series, columns))))
            is_known = codes >= 0
        else:
            codes, self._levels[name] = labelling.numbered(columns, known)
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


def _one_column(y: Any, rows: int) -> np.ndarray:
    column, *others = raw.columns_in(plain(y), rows, "y").values()
    if others:
        raise DerandError("y must have one label for each row. Pass classes rather than one-hot rows.")
    return column


def _digest(decisions: Tensor, labels: Labels) -> str:
    """Of all that was counted."""
    columns = [decisions, labels.y, *labels.attributes.values(), labels.key, labels.weight]
    return digest_of(column for column in columns if column is not None)
