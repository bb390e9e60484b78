from dataclasses import dataclass

import torch

from derand_torch.kernels.clusters import Clusters, Key, WholeRow
from derand_torch.kernels.members import Members
from derand_torch.kernels.selectors import Hashed
from derand_torch.strategies.base import generator
from derand_torch.strategies.clustering import Space, fit_clusters
from derand_torch.strategies.randomized import Family, Randomized


def hashes_of(clusters: Clusters) -> Family:
    return lambda random: Hashed(clusters, torch.randint(-(2**63), 2**63 - 1, (3,), generator=random))


@dataclass(frozen=True, kw_only=True)
class Hashing(Randomized):
    """A pairwise independent hash stands in for the coin: positive where f(x) ≥ (2h(π(x)) − 1)/2k.

    π is the key if the problem was given one, and otherwise the whole row, unless `clusters` asks for that
    many clusters of similar rows.
    """

    name = "hashing"
    clusters: int | None = None
    clustering: str = "projection"

    def family(self, space: Space) -> Family:
        if self.clusters is None:
            return hashes_of(WholeRow() if space.rows.labels.key is None else Key())
        return hashes_of(
            fit_clusters(self.clustering, space, self.clusters, generator(self.seed, "clusters"))
        )

    def _by_probability(self, members: Members) -> bool:
        return members.output.is_one_label
