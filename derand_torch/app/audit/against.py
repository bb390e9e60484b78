"""A model beside the one that it would replace, on the same rows: who flips, and what changes."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import torch

from derand_torch.app.audit.audited import Audited
from derand_torch.app.audit.periods import figure_text
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators.deciding import Decided
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.paired import Change, changes
from derand_torch.guarantees.statement import printable
from derand_torch.progress import stage

_MOST_GROUPS = 24  # that are printed


@dataclass(frozen=True)
class Flips:
    """Among the `rows` of a `group`, or of the file if that is None. Weights play no part."""

    group: str | None
    rows: int
    flipped: int
    directions: list[dict[str, Any]]  # each with its "old" and "new" decision, and its "rows"


@dataclass(frozen=True)
class Comparison:
    checksum: str | None  # of the old model
    flips: list[Flips]
    changes: list[Change]
    flipped_rows: pd.DataFrame  # indexed by their rows in the file

    def to_json(self) -> dict[str, Any]:
        flips = list(map(asdict, self.flips))
        return {"checksum": self.checksum, "flips": flips, "changes": list(map(asdict, self.changes))}

    def lines(self) -> Iterator[str]:
        yield from ("", "Against the old model")
        for each in self.flips[: 1 + _MOST_GROUPS]:
            who = "All rows" if each.group is None else each.group
            ways = ", ".join(
                f"{way['rows']:,} from {way['old']!r} to {way['new']!r}" for way in each.directions
            )
            share = f"{each.flipped:,} of {each.rows:,} decisions flip ({each.flipped / each.rows:.2%})"
            yield printable(f"  {who}: {share}{ways and f': {ways}'}.")
        if further := self.flips[1 + _MOST_GROUPS :]:
            yield f"  and {len(further):,} more groups, which --out writes to certificate.json"
        yield from ("", "Changes, with paired bootstrap intervals")
        yield from (printable(f"  {each.name} {_movement(each)}") for each in self.changes)


def _movement(change: Change) -> str:
    if change.change is None:
        return "cannot be measured"
    by, low, high = (figure_text(end, "+") for end in (change.change, change.low, change.high))
    return f"goes from {figure_text(change.old)} to {figure_text(change.new)}: {by} ({low} to {high})"


@stage("Comparing with the old model")
def compare(audited: Audited, old_model: Decided, confidence: float) -> Comparison:
    audit = audited.audit
    new = audit.decided.decisions
    old = _in_classes_of(audit.decided, old_model)
    measured = Measured(audit.compiled, new, audit.labels)
    if reused := old_model.reused_rows:
        message = (
            f"These rows include the {reused:,} that the old model was trained on, which "
            "flatters it. The flips are right, but compare the figures on rows that neither model has seen."
        )
        warnings.warn(message, DerandWarning, stacklevel=2)

    # With several heads, the first is the one that `derand predict` writes as the prediction.
    before, after = (audit.schema.decode(each.view(len(each), -1)[:, 0]) for each in (old, new))
    table = pd.DataFrame({"old": before, "new": after})
    flips = [_flips(None, table)]
    if groups := audited.groups():
        flips += [_flips(groups.names[code], rows) for code, rows in table.groupby(groups.codes) if code >= 0]
    found = changes(old, new, measured, confidence)
    return Comparison(old_model.checksum, flips, found, table[table["old"] != table["new"]])


def require_comparable(new: Schema, old: Schema) -> None:
    if "regression" in (new.kind, old.kind):
        raise DerandError("--against counts flipped decisions, which a regression has not. Audit each alone.")
    if sorted(map(str, new.classes)) != sorted(map(str, old.classes)):
        raise DerandError(
            f"The old model decides among {old.classes} and the new one among {new.classes}. "
            "Compare two models of the same labels."
        )


def _in_classes_of(new: Decided, old: Decided) -> torch.Tensor:
    """The old decisions as the new model numbers them, since the two may differ in the positive label."""
    if old.decisions.shape != new.decisions.shape:
        raise DerandError("The two models have different numbers of heads. Audit each alone.")
    names = list(map(str, new.schema.classes))
    places = torch.tensor([names.index(str(label)) for label in old.schema.classes])
    return places[old.decisions.long()].to(new.decisions.dtype)


def _flips(group: str | None, table: pd.DataFrame) -> Flips:
    flipped = table[table["old"] != table["new"]]
    directions = flipped.value_counts().reset_index(name="rows").to_dict("records")
    return Flips(group, len(table), len(flipped), directions)
