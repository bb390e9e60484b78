from dataclasses import dataclass

import torch

from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.selectors import RandomlyShifted
from derand_torch.strategies.base import generator
from derand_torch.strategies.clustering import Space, fit_clusters, projection
from derand_torch.strategies.randomized import Family, Randomized

_QUANTILES = 128


@dataclass(frozen=True, kw_only=True)
class VarBin(Randomized):
    """The member whose interval of cumulative weight holds frac(q(x) + r_π(x)) decides.

    q is the training quantile of a random projection, and each cluster has a random shift r.
    """

    name = "varbin"
    clusters: int = 64
    clustering: str = "projection"

    def family(self, space: Space) -> Family:
        clusters = fit_clusters(self.clustering, space, self.clusters, generator(self.seed, "clusters"))
        quantile = projection(space, _QUANTILES, generator(self.seed, "quantile"))
        numbers = 1 + (self.clusters - 1).bit_length()
        return lambda random: RandomlyShifted(
            clusters, torch.randint(RANGE, (numbers,), generator=random), quantile
        )
