"""A run's page for people: one HTML file that needs no network and no scripts.

Jinja escapes every value, so users' names stay text.
"""

import math
from base64 import b64encode
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.ticker import MaxNLocator

from derand_torch import __version__
from derand_torch.app.output import moves, plots, verdict
from derand_torch.app.output.canvas import side_by_side
from derand_torch.app.output.recommendation import recommendation
from derand_torch.app.output.verdict import words_of
from derand_torch.app.output.wording import Words, capitalised, figure, number, signed
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.tasks import HistogramMatching, RocMatching
from derand_torch.distillation.one_cut import OneCut
from derand_torch.guarantees.verdicts import RateInterval
from derand_torch.rates.expressions import Basic

# Every plot that some run draws, so that a clash with a user's file is found before training.
PLOTS = ("rates", "roc", "histogram", "classes", "orderliness", "training", "frontier")
_MOST_LINES = 1000  # of one table

_METHODS = {
    "unconstrained": "trained without constraints",
    "stochastic": "a random member",
    "threshold": "the members' vote or mean",
    "hashing": "the row's hash picks",
    "varbin": "bins, shifted by cluster",
    "best_iterate": "the best single snapshot",
    "draw": "one member, drawn once",
    "lsh": "near rows share a hash",
    "balanced": "clusters whose errors cancel",
    "distill": "one score with one cut",
}
_TERMS = {
    "tpr": "true-positive rate",
    "fpr": "false-positive rate",
    "fnr": "false-negative rate",
    "tnr": "true-negative rate",
    "precision": "precision",
}
_NO_SHARES = ("squared_error", "cost", "fscore")


def write_report(outcome: Outcome, out: Path, run_name: str) -> None:
    """Write `report.html`, and its plots as images under `plots/`."""
    drawn = plots.draw_all(outcome)
    (out / "plots").mkdir(exist_ok=True)
    for name, images in drawn.items():
        (out / "plots" / f"{name}.png").write_bytes(side_by_side(images))
    (out / "report.html").write_text(_render(outcome, drawn, run_name), encoding="utf-8")


@cache
def _environment() -> Environment:
    """It keeps the compiled templates for a sweep's later jobs."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": figure,
        "number": number,
        "signed": signed,
        "proven_violation": verdict.proven_violation,
        "image": lambda png: f"data:image/png;base64,{b64encode(png).decode()}",
    }
    return environment


def _render(outcome: Outcome, drawn: dict[str, list[bytes]], run_name: str) -> str:
    chosen = {
        name: model.origin["chose"] for name, model in outcome.models.items() if "chose" in model.origin
    }
    is_one_cut = isinstance(outcome.models[outcome.chosen], OneCut)
    template = _environment().get_template("report.html")
    return template.render(
        outcome=outcome,
        version=__version__,
        most=_MOST_LINES,
        words=verdict.words_of(outcome),
        recommendation=recommendation(outcome),
        share_limit=_share_limit(outcome),
        cost=verdict.cost(outcome),
        decisions=verdict.decisions(outcome),
        use_of_groups=verdict.use_of_groups(outcome),
        standings=verdict.standings(outcome),
        rate_tables=rate_tables(outcome),
        movers=moves.movers(outcome) if is_one_cut else [],
        leanings=moves.leanings(outcome) if is_one_cut else [],
        flips=moves.flips(outcome),
        about=_METHODS | chosen,
        results=[rows.to_dict("records") for _, rows in outcome.results.groupby("method", sort=False)],
        frontier=[list(rows.itertuples()) for _, rows in outcome.frontier.groupby("slack")],
        plots=drawn,
        run_name=run_name,
    )


def _share_limit(outcome: Outcome) -> float | None:
    """One of the run's own limits that is on a share, for the page to explain."""
    checks = outcome.certificate.strategies[outcome.chosen].constraints
    on_shares = (check for check in checks if not any(f"{name}(" in check.name for name in _NO_SHARES))
    return next((check.limit for check in on_shares if 0 < check.limit < 1), None)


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
    def scale(self) -> list[float]:
        """Round marks for the table's bars, from zero to where they end."""
        changes = [change for line in self.lines.values() for change in line]
        values = [value for change in changes for value in (change.before, change.after.high)]
        top = max((value for value in values if value is not None and value > 0), default=1.0)
        return list(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(0, top))

    def mark(self, value: float) -> str:
        return f"{100 * value:g}%" if self.form.endswith("%") else f"{value:g}"


def rate_tables(outcome: Outcome) -> list[RateTable]:
    words = words_of(outcome)
    before = outcome.figures("unconstrained", "test").rates.tolist()
    after = outcome.certificate.strategies[outcome.chosen].rates
    changes = dict(zip(outcome.compiled.rates, map(Change, before, after), strict=True))
    lines: dict[tuple[str, str], dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
    class_rates = {outcome.compiled.rates[index] for index in outcome.compiled.class_rates}
    is_paired = isinstance(words.task, RocMatching | HistogramMatching)
    # Everyone comes first. Groups follow from the highest rate down, so that the ends show the gap.
    for rate in sorted(
        changes, key=lambda rate: -(changes[rate].after.value or 0) if rate.where else -math.inf
    ):
        title, name = _place(rate, words, by_class=rate in class_rates)
        own = lines[capitalised(title), rate.definition.name]
        # Two rates can read alike, as when one names the group and the other its column.
        if is_paired or name not in own:
            own[name].append(changes[rate])
        elif _counted(own[name][0]) != _counted(changes[rate]):
            own[str(rate)].append(changes[rate])
    tables = [
        RateTable(title, _TERMS.get(name, ""), "z.4f" if name in _NO_SHARES else ".1%", dict(own))
        for (title, name), own in lines.items()
    ]
    return sorted(tables, key=lambda table: len(table.lines) == 1)  # comparisons first


def _counted(change: Change) -> tuple[float | None, int]:
    return change.after.value, change.after.rows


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
