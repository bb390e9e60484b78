"""What a strategy is, and what it may look at."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar
from zlib import crc32

import torch
from torch import Tensor

from derand_torch.arguments import RANGES, optional
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic, Vote, whole_weights
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_model
from derand_torch.strategies.clustering import Space


@dataclass(frozen=True)
class FitData:
    """What a strategy may look at. Test rows are never here.

    Attributes:
        rows: Those on which the constraints are measured.
        compiled: The problem on them, if there is one.
        cluster_rows: Those that clusters are fitted to, where they are not `rows`.
        counted_rows: The rows as they came, where `rows` are smoothed.
        validation_repeats_rows: Whether the validation rows are `rows` again, if with other scores.
        most_draws: How often a strict strategy may draw, where the entry point has a limit of its own.
        rows_name: What messages call `rows`.
    """

    rows: Rows
    compiled: CompiledProblem | None = None
    get_validation: Callable[[], Rows] | None = None
    cluster_rows: Rows | None = None
    counted_rows: Rows | None = None
    validation_repeats_rows: bool = False
    most_draws: int | None = None
    rows_name: str = "training"

    def space(self, members: Members) -> Space:
        return Space(members.grid, (self.cluster_rows or self.rows).identities(members))

    def require_compiled(self, user: str) -> CompiledProblem:
        if self.compiled is None:
            raise DerandError(f"{user} weighs rates, so it needs the labels y and a problem.")
        return self.compiled

    @cached_property
    def validation(self) -> Rows:
        if self.get_validation is None:
            raise DerandError("Choosing among seeds needs validation rows. Fit with a validation loader.")
        return self.get_validation()


class Strategy:
    """Turns the stochastic ensemble into one deterministic model. Subclass it, and write `fit`.

    `name` is its key in `Derandomize.models`, results and metrics; by default the class's, in lower case.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "name"):
            cls.name = cls.__name__.lower()

    def __post_init__(self: Any) -> None:
        """A dataclass's fields are its settings."""
        for setting in fields(self):
            if setting.name in RANGES:
                value = optional(f"{self.name}.{setting.name}", getattr(self, setting.name))
                object.__setattr__(self, setting.name, value)

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        """Return what `member` gives, or another strategy's `fit`. `ensemble.weights` are the members'."""
        raise NotImplementedError

    @staticmethod
    def member(ensemble: Ensemble, index: int) -> Deterministic:
        """The model in which that one member decides every row."""
        return single(ensemble.members, index)

    def measure(self, model: Deterministic, data: FitData) -> Figures:
        """A model's `objective` and `violation` on the rows that the constraints are to be met on."""
        compiled = data.require_compiled(self.name)
        return compiled.figures(compiled.terms(count_model(model, compiled, data.rows)))


def check_name(name: Any) -> None:
    """It becomes a folder, and the start of metrics' names."""
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) and name.strip(".")):
        raise DerandError(f"A strategy's name may hold letters, digits, _ . and -, so it cannot be {name!r}.")
    if name in ("stochastic", "unconstrained"):
        raise DerandError(f"Results list the {name} model under that name. Give the strategy another.")


def generator(seed: int, purpose: str) -> torch.Generator:
    """Random numbers of their own for each purpose, so that clusters and hashes are independent."""
    return torch.Generator().manual_seed(crc32(f"{purpose} {seed}".encode()))


def single(members: Members, index: int | Tensor) -> Deterministic:
    chosen = members.subset(torch.as_tensor(index).view(1))
    return Vote(chosen, whole_weights(torch.ones(1, device=members.source.device)))


def weights_of(ensemble: Ensemble) -> Tensor:
    return whole_weights(ensemble.weights).to(ensemble.members.source.device)
