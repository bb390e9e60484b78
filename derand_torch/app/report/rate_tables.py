"""The problem's rates on the test rows, before and after the constraints, gathered for people."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from derand_torch.app.outcome import Outcome
from derand_torch.app.tasks import HistogramMatching, RocMatching
from derand_torch.app.verdict import words_of
from derand_torch.app.wording import Words, capitalised
from derand_torch.guarantees.verdicts import RateInterval
from derand_torch.rates.expressions import Basic

_TERMS = {
    "tpr": "true-positive rate",
    "fpr": "false-positive rate",
    "fnr": "false-negative rate",
    "tnr": "true-negative rate",
    "precision": "precision",
}
_NO_SHARES = ("squared_error", "cost", "fscore")


@dataclass(frozen=True)
class Change:
    before: float  # the unconstrained model's
    after: RateInterval


@dataclass(frozen=True)
class RateTable:
    """Each line has one change or, where a group is matched with everyone, everyone's and then its own."""

    title: str
    term: str  # the field's own name for the rate, if it has one
    form: str
    lines: dict[str, list[Change]]

    @property
    def top(self) -> float:
        """Where the table's bars end."""
        changes = [change for line in self.lines.values() for change in line]
        values = [value for change in changes for value in (change.before, change.after.high)]
        return max((value for value in values if value is not None and value > 0), default=1.0)


def rate_tables(outcome: Outcome) -> list[RateTable]:
    words = words_of(outcome)
    before = outcome.figures("unconstrained", "test").rates.tolist()
    after = outcome.certificate.strategies[outcome.chosen].rates
    changes = dict(zip(outcome.compiled.rates, map(Change, before, after), strict=True))
    lines: dict[tuple[str, str], dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
    # Everyone comes first. Groups follow from the highest rate down, so that the ends show the gap.
    for rate in sorted(
        changes, key=lambda rate: -(changes[rate].after.value or 0) if rate.where else -math.inf
    ):
        title, name = _place(rate, words, by_class=bool(outcome.compiled.class_rates))
        lines[capitalised(title), rate.definition.name][name].append(changes[rate])
    tables = [
        RateTable(title, _TERMS.get(name, ""), "z.4f" if name in _NO_SHARES else ".1%", dict(own))
        for (title, name), own in lines.items()
    ]
    return sorted(tables, key=lambda table: len(table.lines) == 1)  # comparisons first


def _place(rate: Basic, words: Words, by_class: bool) -> tuple[str, str]:
    """The title of the rate's table, and the name of its line."""
    target = words.schema.target.column
    if by_class and rate.label is not None:
        return f"the share of each class of {target} that is decided rightly", words.class_name(rate.label)
    if isinstance(words.task, RocMatching) and rate.head is not None:
        return words.kind(replace(rate, head=None)), capitalised(words.head(rate.head))
    if isinstance(words.task, HistogramMatching) and rate.definition.name == "share":
        return f"the share of rows by predicted {target}", words.bin(rate).removeprefix("of ")
    if not rate.where:
        return words.kind(rate), "All rows"
    columns = " and ".join(words.column(name) for name, _ in rate.where)
    return f"{words.kind(rate)}, by {columns}", ", ".join(str(value) for _, value in rate.where)
