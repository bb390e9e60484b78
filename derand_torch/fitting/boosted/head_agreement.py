"""Draws the heads of a mixture together, so that they disagree on fewer rows.

The best mixture on counted rows has members that lie far apart, each chosen for its luck on those rows.
Rates are nearly linear in a head, so heads nearer to the mixture's mean can meet the same limits.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.fitting.boosted.heads import heads_of, probabilities_of, whole_heads, with_heads
from derand_torch.kernels.heads import Heads
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.linear_forms import LinearForms
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import shrink
from derand_torch.solvers.program import Fence, Mixture
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.solvers.tangents import settled
from derand_torch.strategies.base import FitData
from derand_torch.strategies.margins import as_strategies_see

_ROUNDS = 5
_STEPS = (0.5, -0.5)  # from the mean towards each member. Both ways, so that the new heads surround it
_PRICE = 2.0  # times the squared share of rows on which a head differs from the mean: 0.0008 for 2%
_MOST_MEMBERS = 32  # a mixture of more contests most rows in any case
_SAMPLE = 4_096  # rows on which heads are compared


def drawn_together(ensemble: Ensemble, data: FitData) -> Ensemble:
    """The best mixture under the same limits, once members pay for their distance. Only heads can move."""
    pool = ensemble.pool
    assert pool is not None
    can_move = isinstance(pool.members.bank, Heads) and pool.weights is None
    if not can_move or not 1 < len(ensemble.members) <= _MOST_MEMBERS:
        return ensemble
    seen, judged = as_strategies_see(ensemble, data)
    assert seen.pool is not None
    compiled = judged.require_compiled("Weighing members")
    sample = (data.counted_rows or data.rows).thinned(_SAMPLE)
    heads = heads_of(pool.members)
    terms = seen.pool.terms
    weights = ensemble.pool_weights()
    for _ in range(_ROUNDS):
        new = _around_mean(heads[weights > 0], weights[weights > 0], sample)
        counted = count_members(with_heads(pool.members, new), compiled, judged.rows)
        heads = torch.cat([heads, new])
        terms = torch.cat([terms, compiled.terms(counted)])
        distance = _disagreement(with_heads(pool.members, heads), len(heads) - len(new), sample)
        weights = _best_mixture(compiled, terms, _PRICE * compiled.goal_size * distance.square())

    is_new = torch.arange(len(heads)) >= len(pool.terms)
    kept = ~is_new | (weights > 0)
    own_terms = pool.terms
    if (added := heads[is_new & kept]).numel():
        own = data.require_compiled("Weighing members")
        counted = count_members(with_heads(pool.members, added), own, data.rows)
        own_terms = torch.cat([own_terms, own.terms(counted)])
    margins = ensemble.margins and replace(ensemble.margins, terms=terms[kept])
    estimate = margins if ensemble.margins is pool.estimate else None
    grown = replace(
        Pool.of(with_heads(pool.members, heads[kept]), own_terms), unseen=pool.unseen, estimate=estimate
    )
    return Ensemble.of(grown, weights[kept], margins)


def _around_mean(heads: Tensor, weights: Tensor, sample: Rows) -> Tensor:
    """The mean comes first. A head's scale is arbitrary, so all are first given scores of one size."""
    probabilities = probabilities_of(sample).double()
    scores = heads[..., :-1] @ probabilities.T + heads[..., -1:]
    heads = heads / scores.abs().mean((1, 2), keepdim=True).clamp(min=1)
    mean = torch.tensordot(weights, heads, dims=1)
    return whole_heads(torch.cat([mean[None], *(mean.lerp(heads, step) for step in _STEPS)]))


def _disagreement(members: Members, other: int, sample: Rows) -> Tensor:
    """The share of decisions in which each member differs from the `other` one."""
    votes = sample.each(lambda inputs, _: members(members.project(inputs)))
    return (votes != votes[:, [other]]).transpose(0, 1).flatten(1).double().mean(1)


def _best_mixture(compiled: CompiledProblem, terms: Tensor, surcharge: Tensor) -> Tensor:
    """Each member's `surcharge` joins its objective, as one more term before the final one."""
    place = terms.shape[1] - 1
    charged = torch.cat([terms[:, :place], surcharge[:, None], terms[:, place:]], dim=1)

    def solve(goal: LinearForms, limits: LinearForms, fence: Fence) -> Mixture:
        goal = LinearForms(pad(goal.index, (0, 1), value=place), pad(goal.weight, (0, 1), value=1))
        return shrink(charged, goal, limits, fence, compiled.owner)

    return settled(compiled, terms, solve).weights
