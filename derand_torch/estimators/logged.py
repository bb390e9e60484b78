"""Certifies any system's logged decisions, as rows or as the counts of a GROUP BY, with no model."""

import warnings
from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding import labelling
from derand_torch.encoding.attributes import spelled
from derand_torch.encoding.intake import columns_in, count_rows, one_column, require_same_order, weights_apart
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import FEW_NUMBERS, Target, fit_target, listed, spell_yes_and_no, unlabelled
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.estimators.certifying import Audit, needs_labels_throughout
from derand_torch.estimators.deciding import Decided
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, is_regression
from derand_torch.saving.model import keys_of
from derand_torch.tables.missing_words import without_words
from derand_torch.tables.numerals import plain_number
from derand_torch.tables.text import PLACEHOLDERS, cell, fold
from derand_torch.tables.values import TRUTH, look_up, numbers_in, parse_numbers, to_levels

_NAME = "decisions"  # of the certificate's one entry
_MOST_ROWS = 2**53  # beyond that, sums of counts are rounded
_ACCEPTED = "accepted=... (--accepted for audit)"
_NOT_KNOWN = "Leave a label blank where it is not known yet."
_SCORES = "Where they are scores, compare them with your cut first."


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
        positive: The positive one of two labels. By default it is 1, yes or true, or else, with a warning,
            the last in sorted order.
        accepted: The decision, or the list of decisions, that stands for the positive label.
        count: How many rows each row stands for. Unlike weights, larger counts narrow the intervals.
    """
    if not isinstance(problem, Problem):
        raise DerandError("Say what to certify, as in problem=dr.Problem(dr.equalized_odds(0.05)).")
    if y is None and needs_labels_throughout(problem):
        raise DerandError("This problem's rates compare decisions with labels. Pass them as y.")
    if count is not None and key is not None:
        raise DerandError("Rows that are counted together have no one key. Leave out count, or key.")
    group, sample_weight = weights_apart(group, sample_weight)
    require_same_order(
        decisions=decisions,
        y=y,
        group=group,
        count=count,
        sample_weight=sample_weight,
        key=key,
        group_probabilities=group_probabilities,
    )
    if not (isinstance(decisions, Sized) and (rows := count_rows(decisions))):
        raise DerandError("There are no rows to certify on. Pass a column or a list of decisions.")

    given = {"decisions": decisions, "y": y, "count": count, "sample_weight": sample_weight, "key": key}
    columns = {name: one_column(each, rows, name) for name, each in given.items() if each is not None}
    groups = columns_in(group, rows, "group")
    times = None
    occurs = np.ones(rows, bool)
    if count is not None:
        occurs, times = counts_in(columns["count"])
        columns = {name: column[occurs] for name, column in columns.items()}
        groups = {name: column[occurs] for name, column in groups.items()}

    decisions = columns["decisions"]
    labels = columns.get("y")
    if positive is None and accepted is None and not is_regression(problem):
        positive = _last_of_two(decisions, labels)
    decided, labels = logged(decisions, labels, problem, positive, accepted)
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


def logged(
    decisions: pd.Series, y: pd.Series | None, problem: Problem, positive: Any, accepted: Any
) -> tuple[Decided, pd.Series | None]:
    """The decisions, under a schema that names the labels; and `y` with those blank that are not known."""
    if (blank := unlabelled(decisions)).any():
        raise DerandError(f"{cell(decisions, blank)}, but every row needs a decision. Leave such rows out.")
    y = None if y is None else _without_placeholders(y)
    if is_regression(problem):
        values = torch.tensor(numbers_in(decisions))
        output = Output("regression", bounded=bool(((values >= 0) & (values <= 1)).all()))
        return Decided(values, output, Schema(Target.of([]), []), name=_NAME), y

    target = _target(_naming_classes(decisions if accepted is None else decisions[:0], y), positive)
    is_binary = target.kind == "binary"
    if accepted is None:
        codes = _as_labels(decisions, target)
    elif is_binary:
        codes = _are_among(
            decisions, list(accepted) if isinstance(accepted, list | tuple | set) else [accepted]
        )
    else:
        raise DerandError(f"{_ACCEPTED} is for two classes, and there are {target.describe()}. {_NOT_KNOWN}")
    if not is_binary and len(np.unique(codes)) < len(target.classes):
        message = f"The labels are read as {target.describe()}, and some are never decided. {_NOT_KNOWN}"
        warnings.warn(message, DerandWarning, stacklevel=3)
    output = Output("binary") if is_binary else Output("multiclass", len(target.classes))
    return Decided(torch.from_numpy(codes.astype(np.int64)), output, Schema(target, []), name=_NAME), y


def _without_placeholders(y: pd.Series) -> pd.Series:
    """A word such as `unknown` can be a class, but not among numbers or yes and no."""
    rest = without_words(y, PLACEHOLDERS)
    return rest if all(label in TRUTH or plain_number(label) for label in _folded(rest)) else y


def _naming_classes(decisions: pd.Series, y: pd.Series | None) -> pd.Series:
    """Values among which is every class: the labels, and where those show only one, the decisions too."""
    known = decisions[:0] if y is None else y[~unlabelled(y)]
    if len(_folded(known)) < 2:
        known = pd.concat([known.astype(str), decisions.astype(str)]).rename(known.name)
    labels = _folded(known)
    return pd.Series([0, 1], name=known.name) if len(labels) < 2 and labels <= TRUTH.keys() else known


def _last_of_two(decisions: pd.Series, y: pd.Series | None) -> Any:
    """The label that scikit-learn would take as positive, where the decisions leave no other doubt."""
    known = _naming_classes(decisions, y)
    labels = _folded(known)
    if len(labels) != 2 or spell_yes_and_no(labels) or labels == {"-1", "1"} or _folded(decisions) - labels:
        return None
    last = max(known.unique(), key=lambda label: (isinstance(label, str), label))
    message = f"Of the two labels, {spelled(last)!r} is taken as the positive one. Name it with positive=..."
    warnings.warn(message, DerandWarning, stacklevel=3)
    return last


def _target(values: pd.Series, positive: Any) -> Target:
    labels = _folded(values)
    if len(labels) == 1:
        raise DerandError(
            f"Every label and decision is {labels.pop()!r}, so the classes are unclear. Write 1 and 0."
        )
    target = fit_target(values, np.arange(len(values)), None, positive)
    if target.kind == "regression":
        raise DerandError(
            f"Column {values.name!r} holds quantities, and these rates count classes. "
            "Compare it with your cut first, or use squared_error() or share()."
        )
    # Training takes every other label as negative, but in a log one of them often means "not known yet".
    negatives = [label for label, code in target.codes.items() if code == 0]
    if len(negatives) > 1 and not spell_yes_and_no(labels):
        raise DerandError(
            f"Column {values.name!r} has several labels besides the positive one: {listed(negatives)}. "
            f"{_NOT_KNOWN} Give the negative ones one name."
        )
    return target


def _as_labels(decisions: pd.Series, target: Target) -> np.ndarray:
    try:
        return target.class_indices(decisions)
    except DerandError as error:
        raise DerandError(
            f"{error} Where decisions have words of their own, name the one that stands for the positive "
            f"label: {_ACCEPTED}. {_SCORES}"
        ) from None


def _are_among(decisions: pd.Series, accepted: list[Any]) -> np.ndarray:
    kinds = list(to_levels(decisions).categories)
    if len(kinds) > FEW_NUMBERS:
        raise DerandError(f"Column {decisions.name!r} holds {len(kinds):,} kinds of decision. {_SCORES}")
    if not accepted:
        raise DerandError(f"Name at least one decision in {_ACCEPTED}.")
    is_accepted = np.zeros(len(decisions), bool)
    for value in accepted:
        is_value = look_up(decisions, {fold(value): 0}) == 0
        if not is_value.any():
            raise DerandError(f"No decision is {value!r}. {nearest(value, kinds)}")
        is_accepted |= is_value
    if len(others := sorted(_folded(decisions[~is_accepted]))) > 1:
        warnings.warn(f"The decisions {listed(others)} all count as negative.", DerandWarning, stacklevel=4)
    return is_accepted


def _folded(column: pd.Series) -> set[str]:
    return set(map(fold, to_levels(column).categories))
