"""`certify`, and the `Audit` behind it and behind `derand audit`: decisions beside their rows' labels."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from torch import Tensor

from derand_torch.encoding import labelling
from derand_torch.encoding.attributes import LevelsOf, exact_levels
from derand_torch.encoding.intake import columns_in, one_column, require_same_order, weights_apart
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators.deciding import Decided, are_raw, decide
from derand_torch.guarantees import certificate
from derand_torch.guarantees.caveats import Training
from derand_torch.guarantees.measured import Measured, uses_labels
from derand_torch.guarantees.provenance import digest_of
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import TIMES, Labels
from derand_torch.rates.problem import Problem, is_regression, named_columns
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
    group_probabilities: Any = None,
    confidence: float = 0.95,
) -> Statement:
    """Check a model's constraints on rows that it was neither trained nor chosen on.

    Args:
        model: One of `Derandomize`'s models, a loaded model, a `Classifier`, a `from_*` wrapper, or any
            estimator with `predict` and `classes_`.
        x: What the model takes. A tuple is a module's several arguments.
        y: The labels. Constraints that use none need none, and the others use the rows that have one.
        group: Each row's group, or several columns: those that the rates name, and whose intersection is the
            group. A `Classifier` or a loaded model also finds its labels and groups in a DataFrame `x`.
        problem: The constraints; by default those that the model was saved or fitted with.
        key: Ids. Rows that share one are not taken to be independent.
        group_probabilities: In place of the groups, one column for each. The verdict is then "estimated".
    """
    is_classifier = hasattr(model, "_fitted_model")
    if isinstance(model, Deterministic):
        model = Model(model)
    elif is_classifier:
        model = model._fitted_model()
    if isinstance(x, Tensor) and isinstance(model, Model) and (is_classifier or are_raw(model, x)):
        x = x.detach().cpu().numpy()
    problem = _problem_for(model, problem)
    group, sample_weight = weights_apart(group, sample_weight)
    require_same_order(
        x=x, y=y, group=group, sample_weight=sample_weight, key=key, group_probabilities=group_probabilities
    )

    decided = decide(model, x, group, key, problem)
    rows = len(decided.decisions)
    if not rows:
        raise DerandError("There are no rows to certify on.")
    schema = decided.schema
    given = columns_in(group, rows, "group")
    probable = labelling.probabilities_given(schema, problem, group_probabilities, rows)
    sources = labelling.sources_given(schema, problem, given, (), decided.took_tensors, probable)
    target = (
        None if y is None else labelling.labels_given(schema, one_column(y, rows, "y"), decided.took_tensors)
    )

    if schema.features and hasattr(x, "columns"):
        frame = x.to_pandas() if hasattr(x, "to_pandas") else x
        target = labelling.labels_in(schema, frame) if target is None else target
        others = [name for name in named_columns(problem) if name not in sources]
        sources |= labelling.sources_in(schema, frame, others)
        sample_weight = schema.weights(frame) if sample_weight is None else sample_weight
    if target is None and needs_labels_throughout(problem):
        raise DerandError("This problem's rates compare decisions with labels. Pass them as y.")
    return Audit.of(decided, problem, target, sources, sample_weight).statement(confidence, "given")


@dataclass(frozen=True)
class Audit:
    """`schema` is the model's, with a level for every group that only these rows have."""

    decided: Decided
    schema: Schema
    compiled: CompiledProblem
    labels: Labels
    training: Training

    @staticmethod
    def of(
        decided: Decided,
        problem: Problem,
        y: pd.Series | Tensor | None,
        sources: labelling.Sources,
        sample_weight: Any,
        levels_of: LevelsOf = exact_levels,
        times: Tensor | None = None,
    ) -> "Audit":
        output = decided.output
        if is_regression(problem) != (output.kind == "regression"):
            raise DerandError(
                "squared_error() and share() are for a regression and the other rates for classes, "
                f"and this model is {output.kind}. Give it a problem of its kind."
            )
        rows = len(decided.decisions)
        schema, labels = labelling.labelled(decided.schema, problem, rows, y, sources, levels_of)
        attributes = labels.attributes | ({} if times is None else {TIMES: times})
        labels = labelling.weighted(replace(labels, attributes=attributes, key=decided.key), sample_weight)

        # One target out of range shows that no part of the rows has a bound on its errors.
        output = replace(output, bounded=output.bounded and bool(((labels.y >= 0) & (labels.y <= 1)).all()))
        compiled = CompiledProblem(labelling.in_names_of(schema, problem), output, labels)
        training = labelling.training_of(decided.schema, problem)
        is_weighted = training.is_weighted or "weighted" in decided.origin
        return Audit(decided, schema, compiled, labels, replace(training, is_weighted=is_weighted))

    def statement(self, confidence: float, rows_name: str, data: certificate.Data | None = None) -> Statement:
        """Of all the rows. Whatever it does not cover is also a warning."""
        whole = replace(self, training=replace(self.training, reused_rows=self.decided.reused_rows))
        found = whole.of_part(slice(None), confidence, rows_name).certificate
        for caveat in found.caveats:
            warnings.warn(caveat.text, DerandWarning, stacklevel=3)
        return Statement(replace(found, data=data or certificate.Data(digest=self._digest())))

    def of_part(self, rows: Tensor | slice, confidence: float, rows_name: str) -> Statement:
        name = self.decided.name
        compiled = self.compiled
        if compiled.problem.min_group or compiled.strata:  # both depend on the rows
            compiled = CompiledProblem(compiled.problem, compiled.output, self.labels[rows])
        measured = Measured(compiled, self.decided.decisions[rows], self.labels[rows])
        found = certificate.certify({name: measured}, confidence, rows_name, self.training)
        return Statement(found.naming({name: self.decided.checksum}))

    def _digest(self) -> str:
        """Of all that was counted."""
        labels = self.labels
        columns = [
            self.decided.decisions,
            labels.y,
            *labels.attributes.values(),
            labels.key,
            labels.weight,
            labels.group_probabilities,
        ]
        return digest_of(column for column in columns if column is not None)


def needs_labels_throughout(problem: Problem) -> bool:
    """Whether no constraint can be checked without labels."""
    return all(map(uses_labels, problem.constraints))


def _problem_for(model: Any, asked: Problem | None) -> Problem:
    """Another problem than the model's own keeps the names of its classes and groups."""
    own = model.problem if isinstance(model, Model) else getattr(model, "_problem", None)
    problem = asked or own
    if not isinstance(problem, Problem):
        raise DerandError("Say what to certify, as in problem=dr.Problem(dr.equalized_odds(0.05)).")
    return labelling.with_levels(problem, (own.levels if own else {}) | problem.levels)
