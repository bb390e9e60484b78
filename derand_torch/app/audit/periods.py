"""An audit for each value of a column, such as a month: its table and its plot."""

import calendar
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError
from derand_torch.guarantees.caveats import LEFT_OUT
from derand_torch.guarantees.statement import Statement, printable
from derand_torch.guarantees.verdicts import Check, Interval
from derand_torch.rates.levels import MISSING_LEVEL
from derand_torch.rates.ratio_limits import bound_in_words
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.numerals import plain_number
from derand_torch.tables.values import to_levels, to_numbers

MOST_PERIODS = 240
_MOST_DAYS = 62  # more dates than that are gathered into months
_MONTHS = {
    name.lower(): month
    for names in (calendar.month_name, calendar.month_abbr)
    for month, name in enumerate(names)
}


@dataclass(frozen=True)
class Periods:
    column: str
    statements: dict[str, Statement]  # in the order of time

    def series(self) -> list[list[Interval]]:
        """Each constraint's figures over the periods, then the objective's if it was measured."""
        rows = [[*each.constraints, each.objective] for each in self.statements.values()]
        *checks, objective = map(list, zip(*rows, strict=True))
        return [*checks, objective] if any(each.value is not None for each in objective) else checks

    def shown(self) -> list[list[Interval]]:
        """As `series`, but a limit on a ratio is read as one."""
        return [list(map(_shown, figures)) for figures in self.series()]

    def table(self) -> pd.DataFrame:
        records = [
            {"period": period, "rows": statement.certificate.rows}
            | {
                name: getattr(figure, name, None)
                for name in ("name", "value", "low", "high", "proven", "verdict")
            }
            | {"left_out": _left_out(statement)}
            for figures in self.series()
            for (period, statement), figure in zip(self.statements.items(), figures, strict=True)
        ]
        return pd.DataFrame(records)

    def lines(self) -> Iterator[str]:
        names = [printable(period) for period in self.statements]
        column = printable(self.column)
        width = max(map(len, [column, *names]))
        if notes := {name: text for name, each in self.statements.items() if (text := _left_out(each))}:
            yield from ("", f"What the verdicts by {column} leave out")
        yield from (printable(f"  {name}: {text}") for name, text in notes.items())
        for figures in self.shown():
            yield ""
            yield printable(f"{figures[0].name}, by {self.column}")
            last = "interval"
            if isinstance(first := figures[0], Check):
                last = f"{last if first.verdict == 'estimated' else 'proven':<18}verdict"
            yield f"  {column:<{width}} {'rows':>9} {'value':>8}  {last}"
            for name, statement, figure in zip(names, self.statements.values(), figures, strict=True):
                start = f"  {name:<{width}} {statement.certificate.rows:>9,} {figure_text(figure.value):>8}"
                interval = f"{figure_text(figure.low)} to {figure_text(figure.high)}"
                if isinstance(figure, Check):
                    is_estimated = figure.verdict == "estimated"
                    yield f"{start}  {interval if is_estimated else figure.proven_limit:<17} {figure.verdict}"
                else:
                    yield f"{start}  {interval}"


def periods_of(column: pd.Series) -> dict[str, np.ndarray]:
    """The positions of each value's rows. Dates, months and numbers are in order, missing cells last."""
    levels = to_levels(column)
    codes = levels.codes.astype(np.int64)
    names = list(levels.categories)
    days = _days(column)
    if days is not None and len(names) > _MOST_DAYS:
        months = pd.Categorical(pd.to_datetime(days, unit="D").strftime("%Y-%m"))
        codes = months.codes.astype(np.int64)
        names = list(months.categories)
    if len(names) > MOST_PERIODS:
        raise DerandError(
            f"--by {column.name} would make {len(names):,} audits, and the limit is {MOST_PERIODS}. "
            "Name a column with fewer values, such as the month."
        )
    rows = {name: np.flatnonzero(codes == code) for code, name in enumerate(names)}
    if all(name.lower() in _MONTHS for name in names):
        names.sort(key=lambda name: _MONTHS[name.lower()])
    elif days is not None:
        names.sort(key=lambda name: days[rows[name][0]])
    elif not all(map(plain_number, names)):
        names.sort(key=_year_first)
    periods = {name: rows[name] for name in names}
    if (codes < 0).any():
        periods[MISSING_LEVEL] = np.union1d(periods.pop(MISSING_LEVEL, codes[:0]), np.flatnonzero(codes < 0))
    return periods


def _year_first(name: str) -> tuple[list[str], str]:
    """So that `Q4 2023` comes before `Q1 2024`, and `W2` before `W10`."""
    return re.findall(r"\d{4}", name), re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


def _days(column: pd.Series) -> np.ndarray | None:
    """None unless the column holds dates. Those whose day and month could be swapped are refused."""
    with suppress(DerandError):
        if to_numbers(column) is not None:
            return None
    return None if parse_dates(column, strict=False)[1].any() else parse_dates(column)[0]


def _left_out(statement: Statement) -> str:
    """A group that the whole file has enough of may be too small in a period."""
    return " ".join(caveat.text for caveat in statement.caveats if caveat.about == LEFT_OUT)


def _shown(figure: Interval) -> Interval:
    if not isinstance(figure, Check) or (ratio := figure.as_ratio) is None:
        return figure
    return replace(ratio, name=f"{ratio.quantity}, {bound_in_words(ratio.relation, ratio.limit)}")


def figure_text(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}z.4f}"
