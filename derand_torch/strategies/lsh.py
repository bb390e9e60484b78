from dataclasses import dataclass

from derand_torch.strategies.hashing import Hashing


@dataclass(frozen=True, kw_only=True)
class LSH(Hashing):
    """Hashing on locality-sensitive buckets, so that near rows mostly share a threshold."""

    name = "lsh"
    clusters: int | None = 1024
    clustering: str = "hyperplanes"
