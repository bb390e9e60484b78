from dataclasses import dataclass

import torch

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.base import FitData, Strategy, generator, single


@dataclass(frozen=True, kw_only=True)
class Draw(Strategy):
    """One member, drawn once by weight, decides every row."""

    name = "draw"
    seed: int = 0

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        drawn = int(torch.multinomial(ensemble.weights, 1, generator=generator(self.seed, "draws")))
        model = single(ensemble.members, drawn)
        # Weights chosen on validation rows could have picked any member of the pool.
        candidates = (
            ensemble.pool.members if ensemble.pool and ensemble.margins is not None else ensemble.members
        )
        model.origin = {
            "draw": {"candidates": len(candidates), "probability": ensemble.weights[drawn].item()}
        }
        return model
