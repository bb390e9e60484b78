"""What a strategy is, and what it may look at."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar
from zlib import crc32

import torch
from torch import Tensor

from derand_torch.arguments import RANGES, optional
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic, Vote, whole_weights
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.clustering import Space


@dataclass
class FitData:
    """What a strategy may look at. Test rows are never here.

    Attributes:
        rows: Those on which the constraints are measured.
        compiled: The problem on them, if there is one.
        cluster_rows: Those that clusters are fitted to, where they are not `rows`.
        counted_rows: The rows as they came, where `rows` are smoothed.
        validation_repeats_rows: Whether the validation rows are `rows` again, if with other scores.
        most_draws: How often a strict strategy may draw, where the door has a limit of its own.
    """

    rows: Rows
    compiled: CompiledProblem | None = None
    get_validation: Callable[[], Rows] | None = None
    cluster_rows: Rows | None = None
    counted_rows: Rows | None = None
    validation_repeats_rows: bool = False
    most_draws: int | None = None

    def space(self, members: Members) -> Space:
        return Space(members.grid, self.cluster_rows or self.rows)

    def require_compiled(self, user: str) -> CompiledProblem:
        if self.compiled is None:
            raise DerandError(f"{user} weighs rates, so it needs the labels y and a problem.")
        return self.compiled

    @cached_property
    def validation(self) -> Rows:
        if self.get_validation is None:
            raise DerandError("Choosing among seeds needs validation rows. Fit with a validation loader.")
        return self.get_validation()


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """A subclass's fields are its settings, and `name` is its key in configs and results."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.name in RANGES:
                value = optional(f"{self.name}.{setting.name}", getattr(self, setting.name))
                object.__setattr__(self, setting.name, value)

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        raise NotImplementedError


def generator(seed: int, purpose: str) -> torch.Generator:
    """Random numbers of their own for each purpose, so that clusters and hashes are independent."""
    return torch.Generator().manual_seed(crc32(f"{purpose} {seed}".encode()))


def single(members: Members, index: int | Tensor) -> Deterministic:
    chosen = members.subset(torch.as_tensor(index).view(1))
    return Vote(chosen, whole_weights(torch.ones(1, device=members.source.device)))


def weights_of(ensemble: Ensemble) -> Tensor:
    return whole_weights(ensemble.weights).to(ensemble.members.source.device)
