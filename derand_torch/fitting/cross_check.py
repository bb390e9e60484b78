"""Weighs members whose scorer has partly learnt its training rows by heart.

On few rows, boosted scores flatter the rates. Out-of-fold scores do not, but they come from other trees than
those that ship. So the constraints must hold on the rows as scored, and on the average of the two.
"""

from derand_torch.rates import held_out
from derand_torch.solvers.ensemble import Ensemble, Margins, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members
from derand_torch.strategies.base import FitData
from derand_torch.strategies.margins import both


def cross_checked(pool: Pool, data: FitData) -> Ensemble:
    """Where both cannot be met, the training rows alone decide."""
    assert pool.unseen is not None
    compiled = data.require_compiled("Weighing members")
    doubled = held_out.twice(compiled, pooled=True)
    rows = both(data.rows, pool.unseen)
    terms = doubled.terms(count_members(pool.members, doubled, rows))
    weights = best_mixture(doubled, terms)
    if doubled.violation(weights @ terms) > 0:
        return Ensemble.of(pool, best_mixture(compiled, pool.terms))
    return Ensemble.of(pool, weights, Margins(rows, True, terms.new_zeros(compiled.stated.stop), terms))
