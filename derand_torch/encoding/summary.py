"""What the user is told about a prepared table."""

import torch
from torch import Tensor

from derand_torch.encoding.roles import Roles
from derand_torch.encoding.schema import GROUP, Schema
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


def summarise(
    schema: Schema, roles: Roles, left_out: dict[str, str], header: list[str]
) -> list[tuple[str, str, str]]:
    """A line for each column that the user named or that is a feature, in the table's order."""
    understood = {
        "target": schema.target.describe(),
        "reference": "earlier decisions",
        "key": "hashed in place of the features",
        "split": "the publisher's split",
        "dropped": "listed in dataset.drop",
    }
    if roles.groups:
        levels = schema.levels[GROUP]
        understood["group"] = f"{len(levels)} groups: {', '.join(levels[:6])}{', ...' if levels[6:] else ''}"
    lines = {name: (role, understood[role]) for name, role in roles.taken.items()}
    lines |= {name: ("left out", reason) for name, reason in left_out.items()}
    lines |= {feature.column: ("feature", feature.describe()) for feature in schema.features}
    return [(name, *lines[name]) for name in header if name in lines]
