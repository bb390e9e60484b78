"""Holds the strategies to the second set of limits that an ensemble with margins meets."""

from dataclasses import replace

from derand_torch.rates import held_out
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData


def both(train: Rows, others: Rows) -> Rows:
    labels = held_out.stacked(train.labels, others.labels)
    return Rows(train.blocks + others.blocks, labels, train.is_sample or others.is_sample)


def as_strategies_see(ensemble: Ensemble, data: FitData) -> tuple[Ensemble, FitData]:
    """With margins, one problem over both sets of rows, so that no strategy need know of them."""
    margins = ensemble.margins
    if margins is None:
        return ensemble, data
    assert ensemble.pool is not None
    doubled = held_out.twice(data.require_compiled("A margin"), margins.pooled)
    tightened = replace(
        data,
        rows=margins.rows,
        compiled=held_out.with_margins(doubled, margins.sizes),
        get_validation=lambda: margins.rows,
        cluster_rows=data.cluster_rows or data.rows,
    )
    return replace(ensemble, pool=replace(ensemble.pool, terms=margins.terms)), tightened
