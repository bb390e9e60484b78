"""All that one audit found, as printed lines and as files."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

import pandas as pd

from derand_torch.app.audit.against import Comparison
from derand_torch.app.audit.periods import Periods
from derand_torch.app.audit.stability import Stability
from derand_torch.guarantees.statement import Statement
from derand_torch.guarantees.subgroups import Finding, Search
from derand_torch.saving.model import beside


@dataclass(frozen=True)
class Results:
    statement: Statement
    search: Search | None
    periods: Periods | None
    stability: Stability | None
    comparison: Comparison | None

    @property
    def statements(self) -> list[Statement]:
        return [self.statement, *(self.periods.statements.values() if self.periods else ())]

    def lines(self) -> Iterator[str]:
        yield str(self.statement)
        for part in (self.comparison, self.periods, self.stability):
            yield from part.lines() if part else ()

    def to_json(self) -> dict[str, Any]:
        return self.statement.to_json() | {
            "by": self.periods and self.periods.column,
            "drift_from": self.stability and self.stability.reference,
            "against": self.comparison and self.comparison.to_json(),
        }

    def files(self, kept: pd.DataFrame) -> dict[str, pd.DataFrame | bytes]:
        """`kept` are the columns of the file that its flipped rows carry along."""
        findings = map(asdict, self.search.findings if self.search else [])
        rates = pd.DataFrame(map(asdict, self.statement.rates))
        files: dict[str, pd.DataFrame | bytes] = {
            "findings.csv": pd.DataFrame(findings, columns=[each.name for each in fields(Finding)]),
            "rates.csv": rates[["name", "value", "low", "high", "rows"]],
        }
        if self.periods:
            from derand_torch.app.audit import periods_plot

            files |= {"periods.csv": self.periods.table(), "periods.png": periods_plot.plot(self.periods)}
        if self.stability:
            from derand_torch.app.audit import stability_plot

            files |= {"drift.csv": self.stability.table, "drift.png": stability_plot.plot(self.stability)}
        if self.comparison:
            flipped = self.comparison.flipped_rows
            decisions = flipped.add_suffix("_prediction").reset_index(names="row")
            files["flips.csv"] = beside(kept.reindex(flipped.index), decisions)
        return files
