"""Certifies any system's logged decisions, as rows or as the counts of a GROUP BY, with no model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding import labelling
from derand_torch.encoding.intake import columns_in, count_rows, one_column, require_same_order
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import MAX_CLASSES, Target, unlabelled
from derand_torch.errors import DerandError, nearest
from derand_torch.estimators.certifying import Audit, needs_labels_throughout
from derand_torch.estimators.deciding import Decided
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, is_regression
from derand_torch.saving.model import keys_of
from derand_torch.tables.text import cell, fold
from derand_torch.tables.values import TRUTH, look_up, numbers_in, parse_numbers

_NAME = "decisions"  # of the certificate's one entry
_MOST_ROWS = 2**53  # beyond that, sums of counts are rounded
_ACCEPTED = "accepted=... (--accepted for audit)"


def certify_decisions(
    decisions: Any,
    y: Any = None,
    group: Any = None,
    *,
    problem: Problem,
    positive: Any = None,
    accepted: Any = None,
    count: Any = None,
    sample_weight: Any = None,
    key: Any = None,
    group_probabilities: Any = None,
    confidence: float = 0.95,
) -> Statement:
    """Check constraints on decisions that were made already. Other arguments are as in `certify`.

    Args:
        decisions: The label that each row was given, or else yes and no, or 1 and 0.
        positive: The positive one of two labels; by default the last in sorted order.
        accepted: The decision, or the list of decisions, that stands for the positive label.
        count: How many rows each row stands for. Unlike weights, larger counts narrow the intervals.
    """
    if not isinstance(problem, Problem):
        raise DerandError("Say what to certify, as in problem=dr.Problem(dr.equalized_odds(0.05)).")
    if y is None and needs_labels_throughout(problem):
        raise DerandError("This problem's rates compare decisions with labels. Pass them as y.")
    if count is not None and key is not None:
        raise DerandError("Rows that are counted together have no one key. Leave out count, or key.")
    require_same_order(
        decisions=decisions,
        y=y,
        group=group,
        count=count,
        sample_weight=sample_weight,
        key=key,
        group_probabilities=group_probabilities,
    )
    if not (rows := count_rows(decisions)):
        raise DerandError("There are no rows to certify on.")

    given = {"decisions": decisions, "y": y, "count": count, "sample_weight": sample_weight, "key": key}
    columns = {name: one_column(each, rows, name) for name, each in given.items() if each is not None}
    groups = columns_in(group, rows, "group")
    times = None
    occurs = np.ones(rows, bool)
    if count is not None:
        occurs, times = counts_in(columns["count"])
        columns = {name: column[occurs] for name, column in columns.items()}
        groups = {name: column[occurs] for name, column in groups.items()}

    labels = columns.get("y")
    target = _target(problem, naming_classes(columns["decisions"], labels, accepted), positive)
    decided = logged(columns["decisions"], Schema(target, []), accepted)
    if key is not None:
        decided = replace(decided, key=keys_of(key, rows))
    probable = labelling.probabilities_given(decided.schema, problem, group_probabilities, rows)
    probable = probable and replace(probable, values=probable.values[occurs])
    sources = labelling.sources_given(decided.schema, problem, groups, probable=probable)
    audit = Audit.of(decided, problem, labels, sources, columns.get("sample_weight"), times=times)
    return audit.statement(confidence, "given")


def counts_in(column: pd.Series) -> tuple[np.ndarray, Tensor]:
    """Which rows have a count above 0, and those counts."""
    counts, _ = parse_numbers(column)
    if (wrong := ~((counts >= 0) & (counts < _MOST_ROWS) & (counts == counts.round()))).any():
        raise DerandError(
            f"{cell(column, wrong)}, but a count of rows is a whole number of 0 or more. Correct it. "
            "If these are weights, give them as sample_weight (--weight for audit)."
        )
    if not 0 < counts.sum() < _MOST_ROWS:
        raise DerandError(f"The counts add up to {counts.sum():,.0f} rows. Check the column {column.name!r}.")
    occurs = counts > 0
    return occurs, torch.from_numpy(counts[occurs].astype(np.int64))


def naming_classes(decisions: pd.Series, y: pd.Series | None, accepted: Any) -> pd.Series:
    """Values among which is every class: the labels, and where those show only one, the decisions too."""
    known = decisions[:0] if y is None else y[~unlabelled(y)]
    if known.nunique() < 2 and accepted is None:
        known = pd.concat([known, decisions[~unlabelled(decisions)]]).rename(known.name)
    values = known.unique()
    if len(values) < 2 and all(fold(value) in TRUTH for value in values):
        return pd.Series([0, 1], name=known.name)
    return known


def logged(decisions: pd.Series, schema: Schema, accepted: Any) -> Decided:
    """`schema` names the labels."""
    if (blank := unlabelled(decisions)).any():
        raise DerandError(f"{cell(decisions, blank)}, but every row needs a decision. Leave such rows out.")
    if schema.kind == "regression":
        values = torch.tensor(numbers_in(decisions))
        output = Output("regression", bounded=bool(((values >= 0) & (values <= 1)).all()))
        return Decided(values, output, schema, name=_NAME)

    if accepted is None:
        codes = _as_labels(decisions, schema.target)
    elif schema.kind == "binary":
        codes = _are_among(decisions, accepted if isinstance(accepted, list | tuple | set) else [accepted])
    else:
        raise DerandError(f"{_ACCEPTED} is for two classes, and there are {len(schema.classes)}.")
    output = Output("binary") if schema.kind == "binary" else Output("multiclass", len(schema.classes))
    return Decided(torch.from_numpy(codes.astype(np.int64)), output, schema, name=_NAME)


def _target(problem: Problem, values: pd.Series, positive: Any) -> Target:
    if is_regression(problem):
        return Target.of([])
    classes = pd.Categorical(values).remove_unused_categories().categories.tolist()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise DerandError(
            f"{values.name} holds {len(classes):,} values, and rates need 2 to {MAX_CLASSES} classes. "
            "If those are scores, compare them with your cut first."
        )
    in_order = sorted(classes, key=lambda label: (isinstance(label, str), label))
    return Target.of(labelling.positive_last(in_order, positive))


def _as_labels(decisions: pd.Series, target: Target) -> np.ndarray:
    try:
        return target.class_indices(decisions)
    except DerandError as error:
        raise DerandError(
            f"{error} Where decisions have words of their own, name the one that stands for the positive "
            f"label: {_ACCEPTED}. Where they are scores, compare them with your cut first."
        ) from None


def _are_among(decisions: pd.Series, accepted: Sequence[Any] | set[Any]) -> np.ndarray:
    places = look_up(decisions, {fold(value): place for place, value in enumerate(accepted)})
    for place, value in enumerate(accepted):
        if place not in places:
            known = list(map(str, decisions.unique()))
            raise DerandError(f"No decision is {value!r}. {nearest(value, known)}")
    return places >= 0
