"""Weighs members whose scorer has partly learnt its training rows by heart.

On few rows, boosted scores flatter the rates. Out-of-fold scores do not, but they come from other trees than
those that ship. So the constraints must hold on the rows as scored, and on the average of the two.
"""

from collections.abc import Iterator

from derand_torch.rates import held_out
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble, Margins, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members
from derand_torch.strategies.base import FitData
from derand_torch.strategies.margins import both

_NOTICEABLE = 0.03  # a miss on the out-of-fold scores


def missed_out_of_fold(ensemble: Ensemble, compiled: CompiledProblem) -> Iterator[str]:
    """The average undoes only half of the flattery, so the user hears where the rest is large."""
    assert ensemble.pool is not None and ensemble.pool.unseen is not None
    table = ensemble.expected(count_members(ensemble.members, compiled, ensemble.pool.unseen))
    excess = compiled.figures(compiled.terms(table)).excess.nan_to_num(0.0)
    if excess.max() > _NOTICEABLE:
        yield (
            "On so few rows the trees flatter the rates: scored out of fold, "
            f"{compiled.problem.constraints[int(excess.argmax())]} is exceeded by {excess.max():.2f}, and "
            "new rows may do the same. A confidence, such as task.confidence=0.9, trains on those scores."
        )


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
