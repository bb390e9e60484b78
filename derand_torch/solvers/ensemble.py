"""The stochastic model, and the pool of candidates that it is drawn from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.rows import Rows


@dataclass(frozen=True)
class Pool:
    """Every candidate member that training kept, with its `terms` on the training rows.

    `trained` `[members]` is false for the constants that seed the pool. `weights` are given where the
    search that found the members has fixed their mixture too. Where the members have learnt the training
    rows, `unseen` are those rows as scored out of fold, and `estimate` is the problem to weigh them by.
    """

    members: Members
    terms: Tensor
    trained: Tensor
    weights: Tensor | None = None
    unseen: Rows | None = None
    estimate: "Margins | None" = None

    @staticmethod
    def of(members: Members, terms: Tensor) -> "Pool":
        """Of members that all count as trained."""
        return Pool(members, terms, torch.ones(len(terms), dtype=torch.bool))


# Adds to a pool the members that another problem needs, on the training rows and then the held-out ones.
Widen = Callable[[Pool, CompiledProblem, Rows], Pool]


@dataclass(frozen=True)
class Margins:
    """The limits are to be met a second time, on other rows. `rates.held_out` says how."""

    rows: Rows  # the training rows, then the others
    compiled: CompiledProblem  # the problem on all of those
    sizes: Tensor  # by how much each stated limit is tightened the second time
    terms: Tensor  # the pool's, on `rows`


@dataclass(frozen=True)
class Ensemble:
    """A stochastic classifier: for each decision, member j is drawn with probability `weights[j]`.

    An ensemble that came from training knows its `pool` and which of those members it has `chosen`.
    It has `margins` if its weights were chosen on further rows too: for a confidence, or an estimate.
    """

    members: Members
    weights: Tensor
    pool: Pool | None = None
    chosen: Tensor | None = None
    margins: Margins | None = None

    @staticmethod
    def of(pool: Pool, weights: Tensor, margins: Margins | None = None) -> "Ensemble":
        """Keep the members of `pool` that have any weight."""
        used = (weights > 1 / RANGE).nonzero()[:, 0]
        return Ensemble(pool.members.subset(used), weights[used] / weights[used].sum(), pool, used, margins)

    def expected(self, per_member: Tensor) -> Tensor:
        """The exact expectation of a quantity `[members, ...]`, such as a table of counts."""
        return torch.tensordot(self.weights.to(per_member), per_member, dims=1)

    def pool_weights(self) -> Tensor:
        """A weight for every member of the pool."""
        assert self.pool is not None and self.chosen is not None
        return self.weights.new_zeros(len(self.pool.terms)).index_copy(0, self.chosen, self.weights)

    def to_cpu(self) -> "Ensemble":
        """Moves the members in place, as `nn.Module.cpu` does."""
        self.members.cpu()
        if self.pool is not None:
            self.pool.members.cpu()
        return self

    def training_terms(self) -> Tensor:
        assert self.pool is not None
        return self.expected(self.pool.terms[self.chosen])
