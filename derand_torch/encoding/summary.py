"""What the user is told about a prepared table."""

import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.roles import Roles
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.encoding.splitting import Parts
from derand_torch.errors import DerandError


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
    if len(target.codes) > len(target.classes):
        negatives = [label for label, code in target.codes.items() if not code]
        notes.append(f"The labels {negatives} of {target.column!r} all count as negative.")
    if group is not None and schema.kind == "binary":
        levels = schema.levels[GROUP]
        table = torch.bincount(2 * group + y, minlength=2 * len(levels)).view(-1, 2)
        for level, label in (table == 0).nonzero().tolist()[:8]:
            notes.append(
                f"Group {levels[level]!r} has no {('negatives', 'positives')[label]} in the training rows."
            )
    return notes


def check_weights(column: pd.Series, weights: Tensor, parts: Parts) -> None:
    for name, part in parts.items():
        if not weights[part].any():
            raise DerandError(
                f"Column {column.name!r} is 0 in every {name} row, from row {column.index[part[0]]} "
                "(counted from 0). Give some of them a weight above 0."
            )


def summarise(
    schema: Schema, roles: Roles, left_out: dict[str, str], header: list[str]
) -> list[tuple[str, str, str]]:
    """A line for each column that the user named or that is a feature, in the table's order."""
    understood = {
        "target": schema.target.describe(),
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
    lines |= {feature.column: ("feature", feature.describe()) for feature in schema.features}
    if roles.score:
        lines[roles.score] = ("score", f"{understood['score']}: {lines[roles.score][1]}")
    return [(name, *lines[name]) for name in header if name in lines]
