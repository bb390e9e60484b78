"""Holds the strategies to the second set of limits that an ensemble with margins meets."""

from dataclasses import replace

from derand_torch.rates import held_out
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData


def stacked(*sets: Rows) -> Rows:
    """As the problems of `rates.held_out` read them."""
    labels = held_out.stacked(*(rows.labels for rows in sets))
    return Rows(
        [block for rows in sets for block in rows.blocks], labels, any(rows.is_sample for rows in sets)
    )


def as_strategies_see(ensemble: Ensemble, data: FitData) -> tuple[Ensemble, FitData]:
    """With margins, one problem over all sets of rows, so that no strategy need know of them."""
    margins = ensemble.margins
    if margins is None:
        return ensemble, data
    assert ensemble.pool is not None
    tightened = replace(
        data,
        rows=margins.rows,
        compiled=margins.compiled,
        get_validation=lambda: margins.rows,
        cluster_rows=data.cluster_rows or data.rows,
    )
    return replace(ensemble, pool=replace(ensemble.pool, terms=margins.terms)), tightened
