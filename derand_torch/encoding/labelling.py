"""Labels and groups as the numbers that rates count, by the names in a schema.

Training, `certify` and an audit all come through `labelled`, so the same rows get the same numbers.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.attributes import Attribute, LevelsOf, exact_levels, name_in_row
from derand_torch.encoding.derived import banded, label_column
from derand_torch.encoding.group_probabilities import GroupProbabilities, require_signal
from derand_torch.encoding.intake import Columns, columns_in, one_column
from derand_torch.encoding.schema import GROUP, Schema, with_missing
from derand_torch.encoding.target import Target, unlabelled
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.guarantees.caveats import Training, blank_group, small_groups
from derand_torch.rates.cells import MOST_CROSSED
from derand_torch.rates.groups import groups_of
from derand_torch.rates.labels import HAS_LABEL, Labels, check_weights
from derand_torch.rates.problem import Problem, columns_of, named_columns
from derand_torch.tables.numerals import plain_number
from derand_torch.tables.text import find_columns, fold
from derand_torch.tables.values import TRUTH_WORDS

# For each column that a rate names, the user's columns whose intersection it is; or else its codes.
Sources = dict[str, list[pd.Series] | Tensor | GroupProbabilities]
_LARGEST_CODE = 2**20  # a larger number is an id, and is named like any other value


def labelled(
    schema: Schema,
    problem: Problem,
    rows: int,
    y: pd.Series | Tensor | None,
    sources: Sources,
    levels_of: LevelsOf = exact_levels,
) -> tuple[Schema, Labels]:
    """The rows' labels and groups, and `schema` with a level for every group that only these rows have."""
    references = list(dict.fromkeys([*schema.references, *columns_of(problem)[2]]))
    attributes = dict(schema.attributes)
    codes = {}
    for name, source in sources.items():
        if isinstance(source, Tensor):
            codes[name] = source
        elif isinstance(source, GroupProbabilities):
            attributes.pop(GROUP, None)
        elif name in references:
            codes[name] = torch.from_numpy(schema.target.class_indices(source[0]))
        else:
            attributes[name] = _attribute(schema, problem, name, source).including(source, levels_of)
            codes[name] = torch.from_numpy(attributes[name].encode(source))

    if not isinstance(y, Tensor):
        y, has_label = _target(schema.target, rows, y)
        codes |= {} if has_label.all() else {HAS_LABEL: has_label}
    schema = replace(schema, attributes=attributes, references=references)
    if isinstance(group := sources.get(GROUP), GroupProbabilities):
        labels = Labels.probable(y, group.values, codes)
        require_signal(labels)
        return replace(schema, group_probabilities=group.names), labels
    return replace(schema, group_probabilities=[]), Labels.of(y, codes)


def for_training(
    problem: Problem,
    y: pd.Series,
    classes: list[Any],
    groups: Columns,
    sample_weight: Any,
    probabilities: Any = None,
) -> tuple[Schema, Problem, Labels]:
    """From Python's arguments: a schema without features, the problem in its names, and the labels."""
    require_labels(y)
    blank = Schema(Target.of(classes, str(y.name)), [])
    # The intersection of many columns would make nearly every row a group of its own.
    also = [GROUP] if len(groups) <= MOST_CROSSED else []
    probable = probabilities_given(blank, problem, probabilities, len(y))
    sources = sources_given(blank, problem, groups, also, probable=probable)
    schema, labels = labelled(blank, problem, len(y), y, sources)
    problem = in_names_of(schema, problem)
    caveats = [
        blank_group(name, problem, labels) for name in named_columns(problem) if name in schema.attributes
    ]
    compared = [name for name in columns_of(problem)[1] if name in labels.attributes]
    caveats += [small_groups(name, problem, groups_of(problem, name, labels)) for name in compared]
    for caveat in filter(None, caveats):
        warnings.warn(caveat.text, DerandWarning, stacklevel=3)
    return schema, problem, weighted(labels, sample_weight)


def weighted(labels: Labels, sample_weight: Any) -> Labels:
    if sample_weight is None:
        return labels
    labels = Labels.of(
        labels.y,
        labels.as_columns() | {"sample_weight": one_column(sample_weight, len(labels), "sample_weight")},
        labels.key,
    )
    check_weights(labels)
    if labels.weight is not None and not labels.weight.any():
        raise DerandError("sample_weight is zero in every row, from row 0 on. Give some a weight above 0.")
    return labels


def in_names_of(schema: Schema, problem: Problem) -> Problem:
    """A copy whose rates can name the schema's classes and groups."""
    classes = {"label": [str(label) for label in schema.classes]} if schema.classes else {}
    return with_levels(problem, classes | problem.levels | schema.levels)


def training_of(schema: Schema, problem: Problem) -> Training:
    """What the `schema` of a model, and the `problem` that it is certified on, tell of its training."""
    attributes = schema.attributes
    seen = problem.levels | schema.levels
    if schema.group_probabilities:  # true groups need not have the names of those columns
        del seen[GROUP]
    return Training(
        levels={name: len(levels) for name, levels in seen.items()},
        merged={
            name: each.merged_level for name, each in attributes.items() if each.merged_level is not None
        },
        is_weighted=bool(schema.weight),
    )


def with_levels(problem: Problem, levels: Mapping[str, Sequence[str]]) -> Problem:
    named = copy(problem)
    named.levels = {column: list(names) for column, names in levels.items()}
    return named


def require_labels(y: pd.Series) -> None:
    if y.hasnans:
        raise DerandError(f"y has no label in row {int(y.isna().argmax())}. Fill it in or remove the row.")


def positive_last(classes: list[Any], positive: Any) -> list[Any]:
    if positive is None:
        return classes
    if len(classes) != 2:
        raise DerandError(f"positive is for two classes, and there are {len(classes)}. Leave it out.")
    if positive not in classes:
        raise DerandError(f"positive={positive!r} is not a label. {nearest(positive, classes)}")
    return classes[::-1] if positive == classes[0] else classes


def labels_given(schema: Schema, y: pd.Series, took_tensors: bool) -> pd.Series | Tensor:
    """As they are, or as codes where they stand for the places of the classes."""
    names = [str(label) for label in schema.classes]
    y = y if took_tensors else _in_bands(schema, schema.target.column, y)
    return _as_codes(y) if names and _are_codes(y, names, 0, took_tensors) else y


def probabilities_given(
    schema: Schema, problem: Problem, values: Any, rows: int
) -> GroupProbabilities | None:
    if values is None:
        return None
    if GROUP not in named_columns(problem):
        raise DerandError(
            "No rate names the group, so group_probabilities would have no effect. Leave them out."
        )
    return GroupProbabilities.given(values, rows, (problem.levels | schema.levels).get(GROUP, ()))


def sources_given(
    schema: Schema,
    problem: Problem,
    given: Columns,
    also: Sequence[str] = (),
    took_tensors: bool = False,
    probable: GroupProbabilities | None = None,
) -> Sources:
    """Among the columns that the caller gave, those that the rates name, and those `also` wanted."""
    references = columns_of(problem)[2]
    parts = {name: [name] for name in given}
    if probable:
        if unnamed := [name for name in given if name == GROUP or name not in named_columns(problem)]:
            raise DerandError(
                f"The group is given twice: as probabilities, and as the column {unnamed[0]!r}. Pass one. "
                "A row whose group is known can have the probability 1 for it."
            )
    elif together := [name for name in given if name not in references]:
        parts.setdefault(GROUP, group_columns(schema.attributes.get(GROUP), together))
    parts = {name: own for name, own in parts.items() if name in (*named_columns(problem), *also)}

    for name in given if GROUP in parts else ():
        if not any(name in own for own in parts.values()):
            named = " & ".join(map(repr, parts[GROUP]))
            message = f"The group is {named}, and no rate names the column {name!r}, so it has no effect."
            warnings.warn(message, DerandWarning, stacklevel=3)

    sources: Sources = {GROUP: probable} if probable else {}
    for name, own in parts.items():
        columns = [given[part] for part in own]
        if name in references:
            decided = labels_given(schema, columns[0], took_tensors)
            sources[name] = decided if isinstance(decided, Tensor) else columns
        else:
            attribute = _attribute(schema, problem, name, columns)
            if not took_tensors and len(attribute.columns) == len(columns):
                columns = list(map(partial(_in_bands, schema), attribute.columns, columns))
            sources[name] = _groups_given(attribute, name, columns, took_tensors)
    return sources


def group_columns(trained: Attribute | None, names: list[str]) -> list[str]:
    """The columns that formed the group in training, in their order then; or else all."""
    return trained.columns if trained and trained.columns and set(trained.columns) <= set(names) else names


def groups_of_rows(attribute: Attribute, groups: Any, rows: int) -> np.ndarray:
    """Each row's level, for a model that decides by group."""
    if groups is None:
        raise DerandError("This model decides by group. Call predict(X, sensitive_features=...).")
    given = columns_in(groups, rows, "sensitive_features")
    columns = [given[name] for name in group_columns(attribute, list(given))]
    if len(columns) == 1 and _are_codes(columns[0], attribute.levels, lowest=0, took_tensors=False):
        return _as_codes(columns[0]).numpy()
    return attribute.encode_known(columns)


def labels_in(schema: Schema, frame: pd.DataFrame) -> pd.Series | None:
    """A table's own column of labels, if it has one."""
    if not has_columns(frame, schema.label_inputs[:1]):
        return None
    return _column_in(schema, frame, schema.target.column)


def sources_in(schema: Schema, frame: pd.DataFrame, names: Sequence[str]) -> Sources:
    """A table's own columns behind the `names`."""

    def source(name: str) -> list[pd.Series] | GroupProbabilities:
        if name == GROUP and schema.group_probabilities:
            return probabilities_in(schema, frame, schema.group_probabilities)
        return [_column_in(schema, frame, part) for part in schema.parts_of(name)]

    return {name: source(name) for name in names}


def probabilities_in(schema: Schema, frame: pd.DataFrame, columns: Sequence[str]) -> GroupProbabilities:
    find_columns(columns, frame.columns)  # one message for all that are missing
    return GroupProbabilities.of([_column_in(schema, frame, name).rename(name) for name in columns])


def has_columns(frame: pd.DataFrame, names: Sequence[str]) -> bool:
    with suppress(DerandError):
        return bool(find_columns(names, frame.columns))
    return False


def _column_in(schema: Schema, frame: pd.DataFrame, name: str) -> pd.Series:
    raw = find_columns([schema.raw_column(name)], frame.columns)
    return label_column(with_missing(frame, raw, schema.missing), name, schema.derived)


def _in_bands(schema: Schema, name: str, column: pd.Series) -> pd.Series:
    """Numbers for a column that training cut into bands are cut too."""
    rule = banded(schema.derived).get(name)
    if rule is None or column.dtype.kind not in "iuf":
        return column
    bands = rule.apply(column.to_frame(rule.column)).rename(column.name)
    if column.isin(range(len(rule.labels))).all() and (bands.cat.codes != column).any():
        raise DerandError(
            f"{column.name} holds small whole numbers, which may be values of {name!r} or the places of its "
            f"bands. Pass the bands' names, {rule.labels}, or leave it out and pass a frame with {name!r}."
        )
    return bands


def _attribute(schema: Schema, problem: Problem, name: str, columns: list[pd.Series]) -> Attribute:
    """With the levels that are known already, if any are."""
    levels = [] if name == GROUP and schema.group_probabilities else problem.levels.get(name, [])
    stated = Attribute.of([str(column.name) for column in columns], levels)
    return schema.attributes.get(name, stated)


def _groups_given(
    attribute: Attribute, name: str, columns: list[pd.Series], took_tensors: bool
) -> list[pd.Series] | Tensor:
    lowest = 0 if "-1" in attribute.levels else -1  # which stands for no group
    if len(columns) == 1 and _are_codes(columns[0], attribute.levels, lowest, took_tensors):
        return _as_codes(columns[0])
    if attribute.levels and (attribute.encode(columns) < 0).all():
        first = name_in_row(columns, 0)
        raise DerandError(
            f"The model knows no {name} of these rows, such as {first!r}. {nearest(first, attribute.levels)}"
        )
    return columns


def _are_codes(column: pd.Series, names: Sequence[str], lowest: int, took_tensors: bool) -> bool:
    """Whether numbers are places among the `names`: if the model took tensors, or no name is a number."""
    if column.dtype.kind not in "biuf" or column.hasnans:
        return False
    numbers = column.to_numpy(np.float64)
    if not (numbers == numbers.round()).all():
        return False
    if not names:
        return took_tensors and bool(np.abs(numbers).max() <= _LARGEST_CODE)
    are_words = not any(plain_number(name) or fold(name) in TRUTH_WORDS for name in names)
    return (took_tensors or are_words) and bool(lowest <= numbers.min() and numbers.max() < len(names))


def _as_codes(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy(np.int64))


def _target(target: Target, rows: int, y: pd.Series | None) -> tuple[Tensor, Tensor]:
    """The labels, with zero where there is none, and which rows have one."""
    has_label = np.zeros(rows, bool) if y is None else y.isin(target.classes).to_numpy(bool)
    if y is not None and not has_label.all():
        has_label = has_label | ~unlabelled(y)
    values = np.zeros(rows, np.float32 if target.kind == "regression" else np.int64)
    if y is not None and has_label.any():
        values[has_label] = target.encode(y[has_label])
    return torch.from_numpy(values), torch.tensor(has_label)
