"""Strategies that draw a selector at random, and the two valid ways to choose among such draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch

from derand_torch.kernels.deterministic import ByMember, ByProbability, Deterministic
from derand_torch.kernels.members import Members
from derand_torch.kernels.selectors import Selector
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.strategies.base import FitData, Strategy, generator, weights_of
from derand_torch.strategies.clustering import Space
from derand_torch.strategies.trial import Trial

Family = Callable[[torch.Generator], Selector]
Origin = dict[str, Any]

_FEWEST_DRAWS = 64
_MOST_DRAWS = 1024
_WORK = 2**24  # decisions and inequalities that `strict` evaluates before it gives up


@dataclass(frozen=True, kw_only=True)
class Randomized(Strategy):
    """With `strict`, selectors are drawn until one meets the constraints on the training rows.

    With `seeds` above 1, that many are drawn and one that passes on validation rows is kept. It is picked
    uniformly from all that pass, topped up with the closest others to the share `keep`. That share is fixed
    beforehand, so Occam's hammer covers the pick at level keep·δ instead of δ/seeds.
    """

    seed: int = 0
    seeds: int = 1
    keep: float = 0.25
    strict: bool = False

    def family(self, space: Space) -> Family:
        """Fit whatever depends on the rows, and return the function that draws the rest."""
        raise NotImplementedError

    def _by_probability(self, members: Members) -> bool:
        """Whether a row's position picks a class by the ensemble's probability, and not a member."""
        return False

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        members = ensemble.members
        weights = weights_of(ensemble)
        family = self.family(data.space(members))
        random = generator(self.seed, "draws")
        draws: Iterator[Selector] = (family(random).to(weights.device) for _ in count())
        kind = ByProbability if members.by_probability or self._by_probability(members) else ByMember
        model = kind(members, weights, next(draws))
        draws = chain([model.selector], draws)

        origin: Origin = {"independent_draw": True}
        if self.strict and len(data.require_compiled("strict").limits):
            candidates, origin = self._meeting_constraints(model, draws, data)
        else:
            candidates = list(islice(draws, self.seeds))
        selector = candidates[0]
        if self.seeds > 1:
            selector, origin = self._picked_on_validation(model, candidates, data, random)
        model = model.replace(selector=selector)
        model.origin = origin
        return model

    def _meeting_constraints(
        self, model: ByMember, draws: Iterator[Selector], data: FitData
    ) -> tuple[list[Selector], Origin]:
        """The first `seeds` draws that pass on the training rows, topped up with the closest others."""
        compiled = data.require_compiled("strict")
        trial = Trial(model, compiled, data.rows)
        most = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // trial.work)) if trial.contested_rows else 1
        tried: list[Selector] = []
        misses: list[float] = []
        for selector in islice(draws, max(data.most_draws or most, self.seeds)):
            tried.append(selector)
            misses.append(max(0.0, trial.violation(selector)))
            if misses.count(0.0) == self.seeds:
                break
        best = sorted(range(len(tried)), key=misses.__getitem__)[: self.seeds]
        miss = misses[best[0]]
        drawn = f"{len(tried):,} draw{'s' * (len(tried) > 1)}"
        smoothed = "" if data.counted_rows is None else "smoothed "
        rows = f"{'a sample of ' * data.rows.is_sample}the {smoothed}{data.rows_name} rows"
        note = f"took {drawn} to meet the constraints on {rows}"
        if miss:
            note = f"met the constraints on {rows} in none of {drawn}, and kept the closest (by {miss:.4f})"
        redraws = {"draws": len(tried), "kept": best[0] + 1, "miss": miss}
        return [tried[index] for index in best], {"redraws": redraws, "note": note}

    def _picked_on_validation(
        self, model: ByMember, candidates: list[Selector], data: FitData, random: torch.Generator
    ) -> tuple[Selector, Origin]:
        trial = Trial(model, data.require_compiled("Choosing among seeds"), data.validation)
        violations = torch.tensor([trial.violation(each) for each in candidates], dtype=torch.float64)
        passed = int((violations <= 0).sum())
        kept = violations.argsort(stable=True)[: max(passed, math.ceil(self.keep * self.seeds))]
        picked = int(kept[torch.randint(len(kept), (), generator=random)])
        selection = {"candidates": self.seeds, "kept": len(kept), "passed": passed, "least_share": self.keep}
        note = (
            f"drew {self.seeds} seeds, of which {passed} met the constraints on the validation rows, "
            f"and picked one of the best {len(kept)} at random"
        )
        return candidates[picked], {"selection": selection, "note": note}
