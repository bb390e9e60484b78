"""Scorers between an old and a fresh one, in the fresh one's family, and their corrections."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from derand_torch.distillation.forests import CORRECTION_TREES, ForestCorrector, Sum
from derand_torch.distillation.linear import LinearCorrector
from derand_torch.distillation.one_cut import Scorer, Trees, Weights
from derand_torch.distillation.plain_trees import leaves_of, renumbered, scaled
from derand_torch.distillation.steering import closeness
from derand_torch.distillation.task import Candidate, Task
from derand_torch.fitting.boosted.trees import Node, PlainForest, Split, compile_forest, splits_of
from derand_torch.kernels.forest import LEAVES
from derand_torch.retraining.pruning import curvature, pruned
from derand_torch.retraining.recoding import columns_over

_ROUNDS = 2  # of correction
_GROWTH = 2.0  # the leaves of a blend, in those of the fresh forest
_CORRECTION_GROWTH = 0.3  # likewise, of each round
_FEWEST_CORRECTION_TREES = 5
_IMITATING_TREES = 150
_IMITATING_RATE = 0.25


class Blends(Protocol):
    def candidates(self, share: float, task: Task, surprise: Tensor) -> Iterator[Candidate]:
        """The blend with that `share` of the fresh scorer, and then its corrections for the `task`."""


class LinearBlends:
    def __init__(self, old: Weights | None, fresh: Weights) -> None:
        self.grid = fresh.grid
        self.ends = torch.stack([old.coefficients if old else 0 * fresh.coefficients, fresh.coefficients])

    def candidates(self, share: float, task: Task, surprise: Tensor) -> Iterator[Candidate]:
        weights = self.ends[0].lerp(self.ends[1], share)
        return LinearCorrector(task, self.grid, self.ends).candidates(weights, surprise, _ROUNDS)


class ForestBlends:
    """Holds the trees of both forests. Where those are too many, some go, and the rest make up for them.

    That is judged on the `made_up` rows, near the cut by their `margins`. Without those, every tree stays.
    """

    def __init__(self, old: Trees | None, fresh: Trees, made_up: Tensor, margins: Tensor | None) -> None:
        self.plain = _side_by_side([fresh, old] if old else [fresh])
        self.trees = [tree for trees in self.plain.outputs for tree in trees]
        self.is_fresh = torch.arange(len(self.trees)) < len(self.plain.outputs[0])
        self.sizes = torch.tensor([len(leaves_of(tree)) for tree in self.trees])
        self.fresh_size = int(self.sizes[self.is_fresh].sum())
        self.made_up = made_up
        self.margins = margins

    def candidates(self, share: float, task: Task, surprise: Tensor) -> Iterator[Candidate]:
        scales = torch.full((len(self.trees),), 1.0 - share, dtype=torch.float64)
        scales[self.is_fresh] = share
        most = _GROWTH * self.fresh_size
        if self.margins is not None and self.sizes[scales > 0].sum() > most:
            scales = pruned(scales, self._curvature, self.sizes, most, keep_signs=bool(task.orders))
        trees = [scaled(tree, own) for tree, own in zip(self.trees, scales.tolist(), strict=True) if own]

        affordable = int(_CORRECTION_GROWTH * self.fresh_size / LEAVES)
        count = min(CORRECTION_TREES, max(_FEWEST_CORRECTION_TREES, affordable))
        corrector = _Restorer(task, self.plain, _read(self.trees), count)
        return corrector.candidates(corrector.forest(trees or [0.0], surprise), _ROUNDS, "")

    @cached_property
    def _curvature(self) -> Tensor:
        assert self.margins is not None
        each = compile_forest([[tree] for tree in self.trees], self.plain.columns, self.plain.steps)
        return curvature(each(self.made_up), closeness(self.margins))


class _Restorer(ForestCorrector):
    def target(self, forest: Sum) -> tuple[float, Tensor]:
        """The least shift by the groups' probabilities that meets the constraints. The teacher is too far."""
        steering = self.task.steering
        parts = self.task.with_groups(forest.scores)
        start = parts.new_zeros(parts.shape[1])
        start[:2] = torch.tensor([1, -steering.best_cut(forest.scores, constrained=False)])
        factors = steering.steer(parts, start, is_floored=torch.arange(len(start)) == 0)
        return factors[0].item(), parts[:, 1:] @ factors[1:]


def can_blend(old: Scorer, fresh: Scorer, task: Task) -> bool:
    """Weights are made monotone when they are blended, which trees cannot be."""
    if isinstance(old, Trees) and isinstance(fresh, Trees):
        return ForestCorrector(task, old.forest.plain, None).is_monotone(old.trees)
    return type(old) is type(fresh)


def imitation(margins: Tensor, fresh: Trees | Weights, task: Task) -> Trees | Weights:
    """A scorer like the `fresh` one, whose sums follow the `margins` of the `task`'s rows near zero."""
    if isinstance(fresh, Weights):
        corrector = LinearCorrector(task, fresh.grid, fresh.coefficients[None])
        return Weights.of(corrector.regress(margins), fresh.grid, task.x)
    trees = ForestCorrector(task, fresh.forest.plain, _read(fresh.trees))
    return trees.scorer(
        trees.forest(trees.regress(margins, margins, _IMITATING_TREES, _IMITATING_RATE), margins)
    )


def _read(trees: Sequence[Node]) -> set[int]:
    return {split.column for tree in trees for split in splits_of(tree)}


def _side_by_side(scorers: Sequence[Trees]) -> PlainForest:
    """An output for each scorer, on the columns of all. Constants are left to the cut."""
    keys = [
        [
            (column >= len(scorer.columns.numbers), span.start, span.stop, step)
            for column, (span, step) in enumerate(
                zip(scorer.columns.spans(), scorer.steps.tolist(), strict=True)
            )
        ]
        for scorer in scorers
    ]
    shared = sorted({key for own in keys for key in own})
    outputs = [
        [renumbered(tree, places) for tree in scorer.trees if isinstance(tree, Split)]
        for scorer, places in zip(scorers, (list(map(shared.index, own)) for own in keys), strict=True)
    ]
    numbers = sum(not is_run for is_run, *_ in shared)
    columns = columns_over([range(start, stop) for _, start, stop, _ in shared], numbers)
    return PlainForest(outputs, columns, np.array([step for *_, step in shared]))
