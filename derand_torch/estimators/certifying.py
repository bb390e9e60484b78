"""`certify`: what some rows prove about any of our models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.estimators import labelling, raw
from derand_torch.estimators.deciding import decide, problem_of
from derand_torch.estimators.given_columns import GivenColumns
from derand_torch.estimators.numbering import require_weight
from derand_torch.guarantees.certificate import Data, certify_measured
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.provenance import digest_of, noting_reuse
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.deterministic import Deterministic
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
        model: One of `Derandomize`'s models, a loaded model, a `Classifier`, a `from_*` wrapper, or any
            estimator with `predict` and `classes_`.
        x: What the model takes. A tuple is a module's several arguments.
        y: The labels. Constraints that use none need none.
        group: Each row's group, or a dict or DataFrame of the columns that the rates name. A model that
            `derand train` saved finds its labels, groups, weights and keys in a DataFrame `x` by itself.
        problem: The constraints; by default those that the model was saved or fitted with.
        key: Ids. Rows that share one are not taken to be independent.
    """
    if isinstance(model, Deterministic):
        model = Model(model)
    own = problem_of(model)
    problem = problem or own
    if not isinstance(problem, Problem):
        raise DerandError("Say what to certify, as in problem=dr.Problem(dr.equalized_odds(0.05)).")
    group = raw.plain(group)
    if isinstance(group, Mapping) and "sample_weight" in group:
        group = dict(group)
        sample_weight = group.pop("sample_weight")
    decided = decide(model, x, group, raw.plain(key), problem)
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
    reader = GivenColumns(decided, schema, levels)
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
    require_weight(labels)
    measured = Measured(compiled, decided.decisions, labels, labelled=target is not None)
    name = (model.strategy if isinstance(model, Model) else None) or "model"
    certificate = certify_measured(name, measured, confidence, "given")
    certificate = replace(certificate, data=Data(digest=_digest(decided.decisions, labels)))
    if decided.features is not None:
        certificate = noting_reuse(certificate, decided.origin, fingerprint([decided.features]))
    return Statement(certificate.naming({name: getattr(model, "checksum", None)}))


def _one_column(y: Any, rows: int) -> np.ndarray:
    column, *others = raw.columns_in(raw.plain(y), rows, "y").values()
    if others:
        raise DerandError("y must have one label for each row. Pass classes rather than one-hot rows.")
    return column


def _digest(decisions: Tensor, labels: Labels) -> str:
    """Of all that was counted."""
    columns = [decisions, labels.y, *labels.attributes.values(), labels.key, labels.weight]
    return digest_of(column for column in columns if column is not None)
