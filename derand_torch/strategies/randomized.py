"""Strategies that draw a selector at random, and the valid way to choose among such draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import ByMember, Deterministic
from derand_torch.kernels.selectors import Selector
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import count_model
from derand_torch.strategies.base import FitData, Strategy, generator, weights_of
from derand_torch.strategies.clustering import Space

Family = Callable[[torch.Generator], Selector]


@dataclass(frozen=True, kw_only=True)
class Randomized(Strategy):
    """With `seeds` above 1, that many selectors are drawn and one that passes on validation rows is kept.

    It is picked uniformly from all that pass, topped up with the closest others to the share `keep`. That
    share is fixed beforehand, so Occam's hammer covers the pick at level keep·δ instead of δ/seeds.
    """

    seed: int = 0
    seeds: int = 1
    keep: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.keep, int | float) and 0 < self.keep <= 1):
            raise DerandError(f"{self.name}'s keep is a share above 0 and at most 1, not {self.keep!r}.")

    def family(self, space: Space) -> Family:
        """Fit whatever depends on the rows, and return the function that draws the rest."""
        raise NotImplementedError

    def module(self, ensemble: Ensemble) -> type[ByMember]:
        return ByMember

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        family = self.family(Space(ensemble.members.grid, data.rows))
        random = generator(self.seed, "draws")
        weights = weights_of(ensemble)
        models = [
            self.module(ensemble)(ensemble.members, weights, family(random).to(weights.device))
            for _ in range(self.seeds)
        ]
        if self.seeds == 1:
            models[0].origin = {"independent_draw": True}
            return models[0]
        compiled = data.require_compiled("Choosing among seeds")
        tables = torch.stack([count_model(model, compiled, data.validation) for model in models])
        violations = compiled.violation(compiled.terms(tables))
        passed = int((violations <= 0).sum())
        kept = violations.argsort(stable=True)[: max(passed, math.ceil(self.keep * self.seeds))]
        model = models[int(kept[torch.randint(len(kept), (), generator=random)])]
        model.origin = {
            "selection": {
                "candidates": self.seeds,
                "kept": len(kept),
                "passed": passed,
                "least_share": self.keep,
            },
            "note": f"drew {self.seeds} seeds, of which {passed} met the constraints on the validation rows, "
            f"and picked one of the best {len(kept)} at random",
        }
        return model
