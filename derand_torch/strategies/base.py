"""What a strategy is, and what it may look at."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar
from zlib import crc32

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic, Vote, whole_weights
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows

MAX_CLUSTERS = 2**16


@dataclass
class FitData:
    """The training rows, the problem on them if there is one, and a way to get the validation rows.

    Test rows are never here.
    """

    rows: Rows
    compiled: CompiledProblem | None = None
    get_validation: Callable[[], Rows] | None = None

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
        for setting, low, high in (
            ("seed", -(2**31), 2**32),
            ("clusters", 1, MAX_CLUSTERS),
            ("seeds", 1, 10_000),
        ):
            value = getattr(self, setting, None)
            if value is not None and not (isinstance(value, int) and low <= value <= high):
                raise DerandError(
                    f"{self.name}'s {setting} must be a whole number from {low} to {high:,}, not {value!r}."
                )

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
