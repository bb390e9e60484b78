"""Drift of the score and the inputs over an audit's periods, by the population stability index (PSI)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtri

from derand_torch.app.audit.periods import periods_of
from derand_torch.guarantees.statement import printable
from derand_torch.progress import stage
from derand_torch.saving.chunks import encoded_chunks
from derand_torch.saving.model import Model
from derand_torch.saving.profile import SCORE, Histogram, counts_in, histogram, profiled_values
from derand_torch.tables.options import ReadOptions

NOTABLE = 0.1  # by the custom of credit scoring, as is the next
LARGE = 0.25
_MOST_NAMED = 3


@dataclass(frozen=True)
class Stability:
    """`table` has a `period`, `name`, `psi`, the `noise` that chance alone can reach, and if it `drifted`."""

    column: str
    reference: str
    table: pd.DataFrame

    def lines(self) -> Iterator[str]:
        yield ""
        yield printable(f"Drift from {self.reference}, by {self.column} (population stability index)")
        for period, rows in self.table.groupby("period", sort=False):
            is_score = rows["name"] == SCORE
            parts = [
                f"score {each.psi:.3f}{' (drifted)' * each.drifted}" for each in rows[is_score].itertuples()
            ]
            drifted = rows[~is_score & rows["drifted"]].sort_values("psi", ascending=False)
            named = [f"{each.name} {each.psi:.3f}" for each in drifted[:_MOST_NAMED].itertuples()]
            more = [f"{len(drifted) - _MOST_NAMED} more"] * (len(drifted) > _MOST_NAMED)
            parts.append(f"drifted inputs: {', '.join(named + more) or 'none'}")
            yield printable(f"  {period}: {'; '.join(parts)}")
        yield f"  Drifted means above {NOTABLE:g}, and above what chance gives on that many rows."


@stage("Measuring drift")
def stability(
    model: Model, path: str, options: ReadOptions, column: pd.Series, confidence: float
) -> Stability | None:
    """A model that was saved without histograms of its training rows is held against the first period."""
    assert model.schema is not None
    chunks = encoded_chunks(model, path, options, labelled=True)
    values = pd.concat(pd.DataFrame(profiled_values(model.module, model.schema, x)) for x, _ in chunks)
    values = values.drop(columns=[column.name], errors="ignore")  # it differs between periods by design
    if values.empty:
        return None
    periods = {period: values.iloc[rows] for period, rows in periods_of(column).items()}

    reference = "training"
    profile: Mapping[str, Histogram] = model.module.origin.get("profile", {})
    if not profile:
        first, rows = next(iter(periods.items()))
        reference = f"{first}, as the model holds no record of its training rows"
        profile = {str(name): histogram(each.to_numpy()) for name, each in rows.items()}

    level = (1 - confidence) / values.shape[1]  # shared among one period's columns
    records = [
        (period, name, *_index(profile[name], rows[name].to_numpy(), level))
        for period, rows in periods.items()
        for name in values
    ]
    table = pd.DataFrame(records, columns=["period", "name", "psi", "noise"])
    table["drifted"] = table["psi"] > table["noise"].clip(lower=NOTABLE)
    return Stability(str(column.name), reference, table)


def _index(trained: Histogram, values: np.ndarray, level: float) -> tuple[float, float]:
    """The index, and about what it exceeds with probability `level` if nothing has changed."""
    counts = np.array([trained["counts"], counts_in(values, trained["edges"])])
    counts = counts[:, counts.any(0)]
    pooled = counts.sum(0) / counts.sum()
    # One more row, spread as all rows are, keeps an empty bin's logarithm finite.
    then, now = (counts + pooled) / (counts.sum(1, keepdims=True) + 1)
    noise = chdtri(max(1, len(pooled) - 1), level) * (1 / counts.sum(1)).sum()
    return float((now - then) @ np.log(now / then)), float(noise)
