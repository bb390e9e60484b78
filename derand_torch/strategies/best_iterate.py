from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import count_members
from derand_torch.strategies.base import FitData, Strategy, single


def best_index(losses: Tensor, violations: Tensor) -> int:
    """The least worse-of-two rank. Equal values share a rank, and ties go to the better objective.

    >>> best_index(torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0.3, 0.1, -0.1, -0.2]))
    1
    """
    ranks = [torch.searchsorted(each.sort().values, each) for each in (losses, violations.clamp(min=0))]
    return int((torch.maximum(*ranks) * len(losses) + ranks[0]).argmin())


def pool_of(ensemble: Ensemble, data: FitData, user: str) -> Pool:
    """The candidates from training or, for members that the user supplied, those members."""
    if ensemble.pool is not None:
        return ensemble.pool
    compiled = data.require_compiled(user)
    terms = compiled.terms(count_members(ensemble.members, compiled, data.rows))
    return Pool.of(ensemble.members, terms)


@dataclass(frozen=True, kw_only=True)
class BestIterate(Strategy):
    """The one snapshot that ranks best on both the objective and the violation."""

    name = "best_iterate"

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        compiled = data.require_compiled(self.name)
        pool = pool_of(ensemble, data, self.name)
        trained = pool.trained.nonzero()[:, 0]
        terms = pool.terms[trained]
        return single(pool.members, trained[best_index(compiled.loss(terms), compiled.violation(terms))])
