"""Selectors replace the ensemble's coin: each gives a row a fixed position in 0..RANGE − 1."""

from torch import Tensor

from derand_torch.kernels.clusters import Bins, Clusters
from derand_torch.kernels.hashing import RANGE, mix, pairwise_hash, pairwise_shifts
from derand_torch.kernels.projection import ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule


class Selector(SavedModule):
    """Called on a `ProjectedBatch`, returns each row's cluster and position."""

    clusters: Clusters


class Hashed(Selector, tag="hashed"):
    """h(π(x))."""

    hash_keys: Tensor

    def __init__(self, clusters: Clusters, hash_keys: Tensor) -> None:
        super().__init__(clusters=clusters, hash_keys=hash_keys)

    def forward(self, batch: ProjectedBatch) -> tuple[Tensor, Tensor]:
        cluster = batch.clustered(self.clusters)
        # A bijection keeps pairwise independence, and breaks up runs such as consecutive ids.
        return cluster, pairwise_hash(mix(cluster), self.hash_keys)


class Shifted(Selector, tag="shifted"):
    """frac(q(x) + r_π(x)), with one shift r per cluster. Without a `quantile`, q is zero."""

    shifts: Tensor
    table: Tensor
    quantile: Bins | None

    def __init__(self, clusters: Clusters, shifts: Tensor, quantile: Bins | None) -> None:
        super().__init__(clusters=clusters, shifts=shifts, quantile=quantile)
        self.register_buffer("table", self.shift_table(), persistent=False)

    def shift_table(self) -> Tensor:
        return self.shifts

    def forward(self, batch: ProjectedBatch) -> tuple[Tensor, Tensor]:
        cluster = batch.clustered(self.clusters)
        position = self.table.index_select(0, cluster)
        if self.quantile is not None:
            position = (position + batch.clustered(self.quantile) * (RANGE // self.quantile.count)) & (
                RANGE - 1
            )
        return cluster, position


class RandomlyShifted(Shifted, tag="randomly_shifted"):
    """As `Shifted`, but `shifts` holds only the 1 + ⌈log₂ C⌉ numbers that generate the table."""

    def shift_table(self) -> Tensor:
        assert self.clusters.count
        return pairwise_shifts(self.shifts, self.clusters.count)
