"""What a run prints. Users' text is never read as markup."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from derand_torch.app.output.moves import flips
from derand_torch.app.output.recommendation import recommendation
from derand_torch.app.output.verdict import cost, proven_violation, standings
from derand_torch.app.output.wording import figure, number, signed
from derand_torch.app.run.outcome import Outcome
from derand_torch.app.run.setup import Setup

_MOST_COLUMNS = 200
_MOST_CONSTRAINTS = 4


def _console(**settings: Any) -> Console:
    return Console(markup=False, highlight=False, emoji=False, **settings)


def say(text: str = "") -> None:
    _console(soft_wrap=True).print(text)


def show_dataset(setup: Setup) -> None:
    dataset = setup.dataset
    sizes = " / ".join(f"{len(split):,}" for split in dataset.splits.values())
    features = dataset.splits["train"].x.shape[1]
    say(f"{dataset.name}: {sizes} rows for {' / '.join(dataset.splits)}, {features} features")
    if setup.config["dataset"]["name"] == "table" or "_target_" in setup.config["dataset"]:
        table = Table("column", "role", "read as", box=box.SIMPLE_HEAD, pad_edge=False)
        for row in dataset.summary[:_MOST_COLUMNS]:
            table.add_row(*row)
        if (more := len(dataset.summary) - _MOST_COLUMNS) > 0:
            table.add_row(f"{more} more", "", "see report.html")
        _show(table)
    for note in dataset.notes:
        say(f"Warning: {note}")


def show_outcome(outcome: Outcome, out: Path) -> None:
    constraints = outcome.compiled.problem.constraints
    _show_recommendation(outcome)
    say()
    if searched := outcome.searched:
        say(f"Chosen on the validation rows: {', '.join(f'{k}={v}' for k, v in searched.items())}")
    say(f"Objective: {outcome.objective_name} ({outcome.direction})")
    if constraints:
        listed = (
            "; ".join(map(str, constraints))
            if len(constraints) <= _MOST_CONSTRAINTS
            else f"{len(constraints)} of {outcome.task.name}"
        )
        say(f"Constraints: {listed}. In brackets, the violation: zero or less is met.")
    _show(_results_table(outcome))
    for name, model in outcome.models.items():
        if note := model.origin.get("note"):
            say(f"{name} {note}.")
    _show_constraints(outcome)
    for note in outcome.notes:
        say(f"Warning: {note}")
    say(f"Model:  {out / 'models' / outcome.chosen}")
    say(f"Report: {out / 'report.html'}")


def _show_recommendation(outcome: Outcome) -> None:
    found = recommendation(outcome)
    say()
    for line in (*found.findings, "This model is not recommended." * (found.tone == "bad"), found.advice):
        if line:
            say(line)


def _show_constraints(outcome: Outcome) -> None:
    say()
    everything = standings(outcome)
    worst = sorted(everything, key=lambda each: (each.train.word != "unmet", each.test.word != "unmet"))
    for each in worst[:_MOST_CONSTRAINTS]:
        say(f"- {each.asks} {each.widest}".rstrip())
        say(f"  Train {each.train}; test {each.test}; new data {each.check.proof} ({each.meaning}).")
    if (more := len(everything) - _MOST_CONSTRAINTS) > 0:
        say(f"- {more} more are in the report.")
    for caveat in outcome.certificate.caveats:
        say(f"Note: {caveat.text}")
    say(f"{cost(outcome)} {flips(outcome)}".rstrip())


def _results_table(outcome: Outcome) -> Table:
    constrained = bool(outcome.compiled.problem.constraints)
    headers = ["method", *outcome.rows, "test\ndrift", "orderly"]
    headers += ["test\ndisparity", "on train", "proven\nviolation"] if constrained else []
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for method, rows in outcome.results.groupby("method", sort=False):
        train, *_, test = by_split = list(rows.itertuples())
        cells = [figure(r.objective) + f" ({signed(r.violation):>7})" * constrained for r in by_split]
        cells += [number(test.drift), number(test.orderliness, ".0%")]
        if constrained:
            entry = outcome.certificate.strategies.get(method)
            cells += [number(test.disparity), "met" if train.violation <= 0 else "unmet"]
            cells += [proven_violation(entry) if entry else ""]
        table.add_row(method, *cells, style="bold" if method == outcome.chosen else None)
    return table


def _show(table: Table) -> None:
    """Never squeeze figures to fit: a narrow terminal wraps the lines instead."""
    console = _console()
    needed = console.measure(table, options=console.options.update_width(160)).maximum
    _console(width=max(console.width, needed)).print(table)
