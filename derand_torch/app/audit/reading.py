"""Reads a file for an audit: with a model that decides its rows, or with decisions that were logged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from derand_torch.app.audit.audited import Audited
from derand_torch.encoding import labelling
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.errors import DerandError
from derand_torch.estimators.certifying import Audit, needs_labels_throughout
from derand_torch.estimators.deciding import Decided
from derand_torch.estimators.logged import counts_in, logged
from derand_torch.kernels.inputs import Inputs
from derand_torch.progress import stage
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.problem import Problem, from_json, is_regression, named_columns, to_json
from derand_torch.saving.chunks import encoded_chunks
from derand_torch.saving.model import Model
from derand_torch.tables.options import ReadOptions
from derand_torch.tables.reader import read_table
from derand_torch.tables.text import column_of, find_columns, fold
from derand_torch.tables.values import to_levels

_WITHOUT_LABELS = "or check a constraint that needs none, such as demographic_parity(0.05)."


@dataclass(frozen=True)
class Log:
    """What the columns of a file of logged decisions are, and which values are positive."""

    decisions: str
    target: str | None
    count: str | None
    weight: str | None
    positive: list[str] | None
    accepted: list[str] | None

    @property
    def unsearched(self) -> list[str]:
        return [name for name in (self.decisions, self.target, self.count, self.weight) if name]


@dataclass(frozen=True)
class Asked:
    """What to check. Whatever is left out is as the model was trained."""

    constraints: Sequence[str] = ()
    groups: Sequence[str] = ()
    group_probabilities: Sequence[str] = ()
    min_group: int | None = None
    blank_is_group: bool | None = None

    def sources(self, schema: Schema, frame: pd.DataFrame, names: Iterable[str]) -> labelling.Sources:
        """The columns behind the `names`, and behind the group if that was asked for."""
        asked: labelling.Sources = {}
        if self.group_probabilities:
            asked[GROUP] = labelling.probabilities_in(schema, frame, self.group_probabilities)
        elif self.groups:
            asked[GROUP] = [column_of(frame, name) for name in self.groups]
        return labelling.sources_in(schema, frame, sorted(set(names) - set(asked))) | asked

    def problem(self, trained: Problem | None = None) -> Problem:
        stated: dict[str, Any] = (
            to_json(trained) if trained else dict.fromkeys(["objective", "maximize", "levels"])
        )
        if self.constraints or not trained:
            stated["constraints"] = self.constraints
        rules = {"min_group": self.min_group, "blank_is_group": self.blank_is_group}
        problem = from_json(stated | {name: value for name, value in rules.items() if value is not None})
        if not problem.constraints and (self.constraints or not trained):
            raise DerandError("--constraint is empty. Write one such as --constraint 'gap(tpr()) <= 0.05'.")
        return problem


@stage("Reading and deciding the rows")
def read_for_model(model: Model, path: str, options: ReadOptions, asked: Asked) -> Audited:
    schema = schema_of(model)
    problem = _problem_of(model, asked)
    if asked.groups and GROUP in schema.attributes:
        raise DerandError("--groups goes with --decisions. This model knows its own group columns.")
    frame = pd.concat(schema.read(path, options, labelled=True))

    y = labelling.labels_in(schema, frame)
    if y is None and needs_labels_throughout(problem):
        raise DerandError(
            f"The table has no column {schema.label_inputs[0]!r}. Add the labels, {_WITHOUT_LABELS}"
        )
    names = set(named_columns(problem))
    if labelling.has_columns(frame, list(map(schema.raw_column, schema.parts_of(GROUP)))):
        names |= schema.attributes.keys() & {GROUP}  # for the search
    sources = asked.sources(schema, frame, names)

    audit = Audit.of(decided_by(model, path, options), problem, y, sources, schema.weights(frame), to_levels)
    unsearched = [] if y is None else find_columns(schema.label_inputs[:1], frame.columns)
    return Audited(Path(path).expanduser(), frame, audit, unsearched)


@stage("Reading the decisions")
def read_log(log: Log, path: str, options: ReadOptions, asked: Asked) -> Audited:
    problem = asked.problem()
    if log.target is None and needs_labels_throughout(problem):
        raise DerandError(f"Name the column of labels with --target, {_WITHOUT_LABELS}")
    if GROUP in named_columns(problem) and not (asked.groups or asked.group_probabilities):
        raise DerandError("The constraints compare groups. Name their columns, as in --groups sex,race.")
    frame = read_table(path, options, expected=[*log.unsearched, *asked.groups, *asked.group_probabilities])
    unsearched = find_columns(log.unsearched, frame.columns)
    if len(set(unsearched)) < len(unsearched):
        raise DerandError("--decisions, --target, --count and --weight each need a column of their own.")

    times = None
    if log.count:
        occurs, times = counts_in(column_of(frame, log.count))
        frame = frame[occurs]
        _refuse_total(frame, times)
    decisions = column_of(frame, log.decisions)
    y = column_of(frame, log.target) if log.target else None
    decided, y = logged(decisions, y, problem, log.positive, log.accepted)
    schema = replace(decided.schema, weight=log.weight)

    sources = asked.sources(schema, frame, named_columns(problem))
    audit = Audit.of(decided, problem, y, sources, schema.weights(frame), to_levels, times)
    return Audited(Path(path).expanduser(), frame, audit, unsearched)


def schema_of(model: Model) -> Schema:
    if model.schema is None:
        raise DerandError(
            "This model was saved without a feature encoding, so it does not know the label's column. "
            "Audit a model that `derand train` saved, or call dr.certify."
        )
    return model.schema


def decided_by(model: Model, path: str, options: ReadOptions) -> Decided:
    chunks = encoded_chunks(model, path, options, labelled=True)
    return Decided.join([Decided.of_model(model, Inputs((x,)), key) for x, key in chunks])


def _refuse_total(frame: pd.DataFrame, times: Tensor) -> None:
    """pandas ends a table with margins in a row named All."""
    if 2 * times[-1] == times.sum() and "all" in map(fold, frame.iloc[-1]):
        raise DerandError("The last row is a total, which would count every row twice. Remove it.")


def _problem_of(model: Model, asked: Asked) -> Problem:
    output = model.module.members.output
    head = 0 if output.kind == "binary" and output.width > 1 else None
    plain = Problem(objective=squared_error() if output.kind == "regression" else error(head=head))
    trained = model.problem or plain
    if asked.constraints and is_regression(asked.problem()) != is_regression(trained):
        raise DerandError(
            f"--constraint does not fit this model, which is {output.kind}. Use squared_error() and "
            "share() for a regression, and the other rates for classes."
        )
    return asked.problem(trained)
