from dataclasses import dataclass

from derand_torch.kernels.deterministic import Deterministic, Vote
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.base import FitData, Strategy, weights_of


@dataclass(frozen=True, kw_only=True)
class Threshold(Strategy):
    """The weighted vote: f(x) > 1/2, the most probable class, or in regression the mean."""

    name = "threshold"

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        return Vote(ensemble.members, weights_of(ensemble))
