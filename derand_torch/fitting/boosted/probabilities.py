"""Fits the scorer that heads share: each row's probability of being in each cell."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.fitting.boosted.boosting import FOLDS, Table, boost
from derand_torch.fitting.boosted.smoothing import row_weights
from derand_torch.fitting.boosted.trees import Node, compile_forest, given, words_of
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.hashing import fingerprint, mix
from derand_torch.kernels.heads import CellProbabilities, LabelModel, OverlappingProbabilities
from derand_torch.kernels.inputs import chunks
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.strata import in_each_group
from derand_torch.solvers.rows import Rows

MAX_PROBABILITIES = 1_024  # a row has one for each label and group
MAX_ALL_PROBABILITIES = 2**28  # of all rows, which is 1 GB

_LABEL_TREES = 1_000  # of one fold's model, over all classes
_MOST_LABEL_ROUNDS = 120
_GROUP_TREES = 400  # likewise, over all labels and groups
_MOST_GROUP_ROUNDS = 15
_GROUP_VALUES = 2**24  # its few trees gain little from more, and scikit-learn copies them several times
_FEWEST_GROUP_ROWS = 100_000
_FEWEST_PARTITION_ROUNDS = 6  # where several partitions share the trees
_PARTITION_ROWS = 20_000
_ROWS_FOR_ONE_MODEL = 15_000  # of a partition. It sees so few of them that it flatters no rate
_EVERY_FOLD = -1  # whose such a model's words are
_ODDS_STEPS = 30


@dataclass(frozen=True)
class FoldedScorer:
    """A `scorer` whose forest is the mean of the folds' models. `folds` says whose each of its words is."""

    scorer: CellProbabilities
    folds: Tensor

    def out_of_fold(self, cells: "Cells") -> tuple[Tensor, Tensor]:
        """The `factors` of every training row, each from the trees that have not seen the row."""
        rows = [torch.from_numpy(np.flatnonzero(cells.fold == each)) for each in range(FOLDS)]
        parts = [self._of_fold(each).factors(cells.x[own]) for each, own in enumerate(rows)]
        back = torch.cat(rows).argsort()
        of_label, of_group = (torch.cat(factor)[back] for factor in zip(*parts, strict=True))
        return of_label, of_group

    def _of_fold(self, fold: int) -> CellProbabilities:
        forest = self.scorer.forest
        own = (self.folds == fold) | (self.folds == _EVERY_FOLD)
        values = forest.values * torch.where(self.folds == fold, FOLDS, 1)[:, None]
        words = [int(of_output.sum()) for of_output in own.split(forest.words)]
        alone = forest.replace(masks=forest.masks[:, own], values=values[own], words=words)
        return self.scorer.replace(forest=alone)


@dataclass(frozen=True)
class ScorerRecipe:
    """How to fit a scorer.

    Attributes:
        runs: The `[start, width]` of each category's one-hot features.
        label: The user's own model of the label. None boosts one.
        unread: Features that the trees leave alone.
    """

    runs: Sequence[Sequence[int]] = ()
    label: LabelModel | None = None
    unread: Collection[int] = ()

    def columns(self, features: int) -> Columns:
        return Columns.of_all(features, self.runs, without=self.unread)

    def fit(self, cells: "Cells") -> FoldedScorer:
        """The odds are left at one."""
        weight = cells.labels.weight if cells.option_weights is None else row_weights(cells.labels)
        table = Table.of(cells.x, self.columns(cells.x.shape[1]), weight)
        outputs = _with_folds(self._group_trees(table, cells))
        if self.label is None:
            most = min(_LABEL_TREES, _MOST_LABEL_ROUNDS * _trees_a_round(cells.classes))
            outputs = _with_folds(boost(table, cells.y.numpy(), cells.classes, cells.fold, most)) + outputs
        forest = compile_forest([[tree for _, tree in output] for output in outputs], table.columns)
        folds = [fold for output in outputs for fold, tree in output for _ in range(words_of(tree))]
        odds = torch.ones(cells.classes, dtype=torch.float64)
        if cells.overlap:
            scorer: CellProbabilities = OverlappingProbabilities(forest, self.label, odds, cells.sizes)
        else:
            scorer = CellProbabilities(forest, self.label, odds, cells.groups)
        return FoldedScorer(scorer, torch.tensor(folds))

    def _group_trees(self, table: Table, cells: "Cells") -> list[list[list[Node]]]:
        """For each fold, label and group. The label is one more column, so a rare one learns from others."""
        count = max(_FEWEST_GROUP_ROWS, _GROUP_VALUES // len(table.columns))
        folds = FOLDS
        if cells.overlap and len(cells.y) >= _ROWS_FOR_ONE_MODEL:
            count = min(_PARTITION_ROWS, len(cells.y) // 2)
            folds = 1
        rows = np.sort(np.random.default_rng(0).permutation(len(cells.y))[:count])
        options = (cells.options * rows[:, None] + np.arange(cells.options)).ravel()
        rows = options // cells.options
        with_label = table[rows].with_codes(cells.y.numpy()[rows], cells.classes)
        weight = None if cells.option_weights is None else cells.option_weights.numpy()[options]
        with_label = replace(with_label, weight=weight, worth=cells.worth)
        column = len(table.columns)
        by_partition = [
            boost(
                with_label,
                group.numpy()[options],
                size,
                cells.fold[rows],
                _most_group_trees(cells, size),
                folds,
            )
            for group, size in zip(cells.group.T, cells.sizes, strict=True)
        ]
        return [
            [
                [given(tree, column, label) for tree in trees]
                for label in range(cells.classes)
                for trees in chain.from_iterable(of_fold)
            ]
            for of_fold in zip(*by_partition, strict=True)
        ]


class Cells:
    """Training rows on the CPU, each with its label and its group.

    A group here is any combination of the values that the rates name, if some row has it. Where the
    groups `overlap`, a row is in one group of each of several partitions.

    Attributes:
        rows: The given ones in an `order` that depends on what they hold, and not on how they came.
        options: How many groups a row may be in: one, or with group probabilities all of them.
        group: Each option's in each partition, `[rows · options, partitions]`. Each has its `sizes`.
        worth: That of an option to the group's trees, beside a row whose group is known.
        examples: A row's labels for each of the scorer's `[classes · groups]` probabilities.
        fold: Each row's. Every cell is dealt out evenly, unless rows that share a key must stay together.
    """

    def __init__(self, compiled: CompiledProblem, rows: Rows) -> None:
        tensors = rows.blocks[0].tensors()
        if (
            len(rows.blocks) > 1
            or len(tensors) > 1
            or tensors[0].ndim != 2
            or not tensors[0].is_floating_point()
        ):
            raise DerandError(
                "Boosting and smoothing need a table: one matrix of numbers, `[rows, features]`."
            )
        if compiled.output.kind == "regression":
            raise DerandError(
                "Boosting and smoothing are for classifiers. For a regression, use a linear or MLP model."
            )
        content = torch.cat([fingerprint([part]) for part in chunks(tensors[0])]).cpu()
        self.order = torch.from_numpy(np.lexsort([content, *rows.labels.sort_keys()]))
        order = self.order.to(tensors[0].device)
        self.rows = replace(rows, blocks=[rows.blocks[0].select(order)], labels=rows.labels[order])
        self._kind = content[self.order].unique(return_inverse=True)[1]
        self.labels = self.rows.labels.map(Tensor.cpu)
        self.x = self.rows.blocks[0].tensors()[0].cpu().float()
        self.y = self.labels.y.long()
        self.classes = compiled.output.classes
        self._find_groups(compiled)

        key = self.labels.key
        place = (
            np.arange(len(self.y)) if key is None else mix(key.long()).unique(return_inverse=True)[1].numpy()
        )
        self.fold = place % FOLDS

    def _find_groups(self, compiled: CompiledProblem) -> None:
        strata = compiled.cells.strata
        options = in_each_group(self.labels) if strata else self.labels
        self.options = len(options) // len(self.y)
        self.option_weights = options.weight
        self.worth = strata.signal**2 / self.options if strata else 1.0
        kinds = (compiled.cells(options) // self.classes).T.numpy()
        found = [np.unique(own, return_index=True, return_inverse=True) for own in kinds]
        _, firsts, groups = zip(*found, strict=True)
        self.group = torch.from_numpy(np.stack(groups)).T
        self.sizes = list(map(len, firsts))
        self.groups = sum(self.sizes)
        self.overlap = len(self.sizes) > 1
        _check_size(len(self.y), self.classes, self.groups)
        first = torch.from_numpy(np.concatenate(firsts)).repeat(self.classes)
        self.examples = replace(options[first], y=torch.arange(self.classes).repeat_interleave(self.groups))

    def places(self, compiled: CompiledProblem, examples: Labels) -> Tensor:
        """The cell of each probability, `[copies, classes · groups]`, for copies of the `examples`."""
        partition = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))
        cells = compiled.cells(examples).reshape(-1, self.groups, len(self.sizes))
        return cells[:, torch.arange(self.groups), partition].reshape(-1, self.classes * self.groups)

    def alike(self, values: Tensor) -> Tensor:
        """Each row's `values` as their mean over equal rows, which no model can tell apart."""
        sums = torch.zeros_like(values).index_add_(0, self._kind, values)
        return sums[self._kind] / self._kind.bincount()[self._kind, None]

    def odds_for(self, of_label: Tensor) -> Tensor:
        """The factors under which these probabilities have the rows' shares of the labels.

        Training with class weights, or on other rows, shifts the probabilities of a model in this way.
        """
        weight = row_weights(self.labels)
        wanted = self.y.bincount(weight, minlength=self.classes)
        odds = torch.ones(self.classes, dtype=torch.float64)
        for _ in range(_ODDS_STEPS):
            expected = (weight / (of_label @ odds)) @ of_label * odds
            odds = odds * wanted / expected.clamp(min=1e-12)
            odds = (odds / odds.max()).clamp(min=1e-4)
        return odds


def _check_size(rows: int, classes: int, groups: int) -> None:
    most = min(MAX_PROBABILITIES, MAX_ALL_PROBABILITIES // rows)
    if classes * groups > most:
        raise DerandError(
            f"Boosting and smoothing estimate a probability for each class and group. {classes:,} classes "
            f"and {groups:,} groups make {classes * groups:,}, and for {rows:,} rows the limit is {most:,}. "
            "Merge groups or classes, or train a linear model without smoothing."
        )


def _with_folds(by_fold: list[list[list[Node]]]) -> list[list[tuple[int, Node]]]:
    """For each output, its trees and the fold that each has not seen."""
    folds = range(FOLDS) if len(by_fold) == FOLDS else [_EVERY_FOLD]
    return [
        [(fold, tree) for fold, trees in zip(folds, output, strict=True) for tree in trees]
        for output in zip(*by_fold, strict=True)
    ]


def _most_group_trees(cells: Cells, groups: int) -> int:
    """For a partition with so many `groups`. It has its share of the trees, but enough to learn something."""
    most = min(_GROUP_TREES // cells.classes, _MOST_GROUP_ROUNDS * _trees_a_round(groups))
    share = _GROUP_TREES // cells.classes * groups // cells.groups
    return min(most, max(share, _FEWEST_PARTITION_ROUNDS))


def _trees_a_round(classes: int) -> int:
    return 1 if classes <= 2 else classes
