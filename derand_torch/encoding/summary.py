"""What the user is told about a prepared table."""

import re

import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.roles import Roles
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.encoding.source import Source
from derand_torch.encoding.splitting import Parts
from derand_torch.encoding.target import spell_yes_and_no
from derand_torch.errors import DerandError
from derand_torch.tables.options import setting
from derand_torch.tables.text import find_columns
from derand_torch.tables.values import parse_numbers


def check_labels(schema: Schema, y: Tensor, group: Tensor | None) -> list[str]:
    """Warnings about the labels of the training rows, or an error if nothing can be learned from them."""
    target = schema.target
    notes: list[str] = []
    if not target.codes:
        return notes
    counts = torch.bincount(y.long(), minlength=len(target.classes))
    if counts.count_nonzero() < 2:
        only = target.classes[int(counts.argmax())]
        raise DerandError(
            f"The training rows hold the single class {only!r} of {target.column!r}. Add more rows."
        )
    if absent := [label for label, count in zip(target.classes, counts, strict=True) if not count]:
        notes.append(f"No training row has the classes {absent} of {target.column!r}.")
    negatives = [label for label, code in target.codes.items() if not code]
    if len(negatives) > 1 and not spell_yes_and_no(target.codes):
        notes.append(f"The labels {negatives} of {target.column!r} all count as negative.")
    if group is not None and schema.kind == "binary":
        levels = schema.levels[GROUP]
        table = torch.bincount(2 * group + y, minlength=2 * len(levels)).view(-1, 2)
        for level, label in (table == 0).nonzero().tolist()[:8]:
            notes.append(
                f"Group {levels[level]!r} has no {('negatives', 'positives')[label]} in the training rows."
            )
    return notes


def check_guessed_kind(schema: Schema) -> list[str]:
    """Grades and counts are often meant as a quantity, or as a pass and a fail."""
    classes = schema.classes
    if schema.kind != "multiclass" or (len(classes) <= 10 and isinstance(classes[0], str)):
        return []
    upper_half = [str(label) for label in classes[len(classes) // 2 :]]
    return [
        f"The target {schema.target.column!r} is read as {len(classes)} classes. For two, list the positive "
        f"labels, as in {setting('positive', upper_half)}. For a quantity, set dataset.kind=regression "
        "with a task such as histogram_matching. To keep the classes, set dataset.kind=multiclass."
    ]


def check_blindness(schema: Schema, source: Source, roles: Roles, header: list[str]) -> list[str]:
    """Warnings about columns that the constraints name and that are features too."""
    raw = [roles.derived[name].column if name in roles.derived else name for name in roles.slices.values()]
    read = {feature.column for feature in schema.features}
    fix = "dataset.drop" if source.features is None else "dataset.groups"
    return [
        f"The model reads {name!r}, a column that it is constrained on. "
        f"To decide without it, list it in {fix}."
        for name in dict.fromkeys(find_columns(raw, header))
        if name in read
    ]


def check_weights(column: pd.Series, weights: Tensor, parts: Parts) -> None:
    for name, part in parts.items():
        if not weights[part].any():
            raise DerandError(
                f"Column {column.name!r} is 0 in every {name} row, from row {column.index[part[0]]} "
                "(counted from 0). Give some of them a weight above 0."
            )


def summarise(
    schema: Schema, roles: Roles, left_out: dict[str, str], sample: pd.DataFrame
) -> list[tuple[str, str, str]]:
    """A line for each column that the user named or that is a feature, in the table's order."""
    understood = {
        "target": schema.target.describe(),
        "probability": "of being in this group",
        "reference": "earlier decisions",
        "key": "hashed in place of the features",
        "split": "says which rows are for train, val and test",
        "weight": "how much each row counts",
        "score": "your own score",
        "dropped": "listed in dataset.drop",
    }
    if roles.groups:
        levels = schema.levels[GROUP]
        understood["group"] = f"{len(levels)} groups: {', '.join(levels[:6])}{', ...' if levels[6:] else ''}"
    lines = {name: (role, understood[role]) for name, role in roles.taken.items()}
    lines |= {name: ("left out", reason) for name, reason in left_out.items()}
    for feature in schema.features:
        example = _example(sample[feature.column]) if feature.type == "number" else ""
        lines[feature.column] = ("feature", feature.describe() + example)
    if roles.score:
        lines[roles.score] = ("score", f"{understood['score']}: {lines[roles.score][1]}")
    return [(name, *lines[name]) for name in sample.columns if name in lines]


def _example(column: pd.Series) -> str:
    """How a number with two readings was read, unless that is as Python would."""
    for row, text in enumerate(column.iloc[:100].tolist()):
        if isinstance(text, str) and re.fullmatch(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*", text):
            number = f"{parse_numbers(column.iloc[[row]], strict=False)[0][0]:.3f}"
            return "" if number == text else f"; {text!r} is {float(number):g}"
    return ""
