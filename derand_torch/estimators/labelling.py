"""Finds the labels and groups in raw rows to certify on, by a saved model's schema."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy

import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.attributes import fit_attribute
from derand_torch.encoding.derived import label_column
from derand_torch.encoding.schema import Schema, with_missing
from derand_torch.encoding.target import unlabelled
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.measured import needs_labels
from derand_torch.rates.problem import Problem, columns_of
from derand_torch.tables.text import column_of, find_columns

Columns = dict[str, Tensor]
Levels = dict[str, list[str]]


def with_levels(problem: Problem, levels: Mapping[str, Sequence[str]]) -> Problem:
    named = copy(problem)
    named.levels = {column: list(names) for column, names in levels.items()}
    return named


def uses_labels(problem: Problem) -> list[bool]:
    """For each constraint."""
    return [any(map(needs_labels, constraint.excess.leaves())) for constraint in problem.constraints]


def can_do_without_labels(problem: Problem) -> bool:
    """Whether any constraint can then be checked."""
    return not all(uses_labels(problem))


def target_in(schema: Schema, frame: pd.DataFrame, problem: Problem) -> Tensor | None:
    """None where the labels are absent, or not all in yet, and the constraints can be checked without."""
    source = schema.label_inputs[:1]
    if not has_columns(frame, source):
        if can_do_without_labels(problem):
            return None
        raise DerandError(
            f"The table has no column {source[0]!r}. Add the labels, or check a constraint that needs none, "
            "such as demographic_parity(0.05)."
        )
    frame = with_missing(frame, find_columns(source, frame.columns), schema.missing)
    blank = unlabelled(column_of(frame, source[0]))
    if blank.any() and can_do_without_labels(problem) and (blank.all() or not any(uses_labels(problem))):
        message = (
            f"{blank.sum():,} rows have no {source[0]!r}, so only figures that need no labels are given."
        )
        warnings.warn(message, DerandWarning, stacklevel=2)
        return None
    return torch.from_numpy(schema.target.encode(label_column(frame, schema.target.column, schema.derived)))


def columns_in(
    schema: Schema, frame: pd.DataFrame, problem: Problem, names: Sequence[str]
) -> tuple[Columns, Levels]:
    """The columns `names` of raw rows. One that training did not slice by has the levels that it shows."""
    codes = {}
    levels = {}
    for name in names:
        known = schema.attributes.get(name)
        parts = known.columns if known else [name]
        cleared = with_missing(frame, find_columns(sources_of(schema, name), frame.columns), schema.missing)
        columns = [label_column(cleared, part, schema.derived) for part in parts]
        if name in columns_of(problem)[2]:
            codes[name] = torch.from_numpy(schema.target.class_indices(columns[0]))
            continue
        attribute = known or fit_attribute(columns)[0]
        codes[name] = torch.from_numpy(attribute.encode(columns))
        levels[name] = attribute.levels
        warn_of_unseen(name, codes[name])
    return codes, levels


def sources_of(schema: Schema, name: str) -> list[str]:
    """The raw columns behind one that a rate names."""
    parts = schema.attributes[name].columns if name in schema.attributes else [name]
    return [schema.derived[part].column if part in schema.derived else part for part in parts]


def named_columns(problem: Problem) -> list[str]:
    return sorted(set().union(*columns_of(problem)))


def has_columns(frame: pd.DataFrame, names: Sequence[str]) -> bool:
    with suppress(DerandError):
        return bool(find_columns(names, frame.columns))
    return False


def warn_of_unseen(name: str, codes: Tensor) -> None:
    if unseen := int((codes < 0).sum()):
        message = f"{unseen:,} rows have a {name} that training did not see. No gap covers them."
        warnings.warn(message, DerandWarning, stacklevel=3)
