"""Fits the scorer that heads share: each row's probability of being in each cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.fitting.boosted.boosting import Table, boost
from derand_torch.fitting.boosted.trees import Node, compile_forest, given
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.heads import CellProbabilities, LabelModel
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.rows import Rows

MAX_PROBABILITIES = 1_024  # a row has one for each label and group
MAX_ALL_PROBABILITIES = 2**28  # of all rows, which is 1 GB

_LABEL_TREES = 1_000  # of the trial, over all classes
_MOST_LABEL_ROUNDS = 120
_GROUP_TREES = 600  # over all labels and groups
_MOST_GROUP_ROUNDS = 40
_GROUP_VALUES = 2**24  # its few trees gain little from more, and scikit-learn copies them several times
_FEWEST_GROUP_ROWS = 100_000
_ODDS_STEPS = 30
_FOLDS = 3


@dataclass(frozen=True)
class ScorerRecipe:
    """How to fit a scorer.

    Attributes:
        runs: The `[start, width]` of each category's one-hot features.
        label: The user's own model of the label. None boosts one.
    """

    runs: Sequence[Sequence[int]] = ()
    label: LabelModel | None = None
    seed: int = 0

    def columns(self, features: int) -> Columns:
        hot = {feature for start, width in self.runs for feature in range(start, start + width)}
        numbers = [feature for feature in range(features) if feature not in hot]
        return Columns(torch.tensor(numbers, dtype=torch.long), [list(run) for run in self.runs])

    def fit(self, cells: "Cells", rows: np.ndarray | slice = slice(None)) -> CellProbabilities:
        """On those `rows` of `cells`. The odds are left at one."""
        table = Table.of(cells.x[rows], self.columns(cells.x.shape[1]), cells.weights(rows))
        y = cells.y[rows].numpy()
        group = cells.group[rows].numpy()
        outputs: list[Sequence[Node]] = []
        if self.label is None:
            most = min(_LABEL_TREES, _MOST_LABEL_ROUNDS * _trees_a_round(cells.classes))
            outputs += boost(table, y, cells.classes, most_trees=most, refit=True, seed=self.seed)
        outputs += self._group_trees(table, y, group, cells)
        odds = torch.ones(cells.classes, dtype=torch.float64)
        return CellProbabilities(compile_forest(outputs, table.columns), self.label, odds, cells.groups)

    def _group_trees(
        self, table: Table, y: np.ndarray, group: np.ndarray, cells: "Cells"
    ) -> list[list[Node]]:
        """For each label and group. The label is one more column, so a rare label learns from the others."""
        most = min(_GROUP_TREES // cells.classes, _MOST_GROUP_ROUNDS * _trees_a_round(cells.groups))
        count = max(_FEWEST_GROUP_ROWS, _GROUP_VALUES // len(table.columns))
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(y))[:count])
        by_group = boost(
            table[rows].with_codes(y[rows], cells.classes),
            group[rows],
            cells.groups,
            most_trees=most,
            refit=False,
            seed=self.seed,
        )
        column = len(table.columns)
        return [
            [given(tree, column, label) for tree in trees]
            for label in range(cells.classes)
            for trees in by_group
        ]

    def out_of_fold(self, cells: "Cells") -> tuple[Tensor, Tensor]:
        """The `factors` of every row, each from a scorer that has not seen the row."""
        fold = np.random.default_rng(self.seed).permutation(len(cells.y)) % _FOLDS
        if cells.key is not None:
            fold = fold[np.unique(cells.key.numpy(), return_inverse=True)[1]]
        parts = [self.fit(cells, fold != each).factors(cells.x[fold == each]) for each in range(_FOLDS)]
        back = np.argsort(np.argsort(fold, kind="stable"))
        of_label, of_group = (torch.cat(factor)[back] for factor in zip(*parts, strict=True))
        return of_label, of_group


class Cells:
    """Training rows on the CPU, each with its label and its group.

    A group here is any combination of the values that the rates name, if some row has it.

    Attributes:
        places: The problem's cell for each of the scorer's `[classes · groups]` probabilities.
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
        labels = rows.labels.map(Tensor.cpu)
        self.x = tensors[0].cpu().float()
        self.y = labels.y.long()
        self.key = labels.key
        self._weight = labels.weight
        self.classes = compiled.output.classes
        present, self.group = (compiled.cells(labels) // self.classes).unique(return_inverse=True)
        self.groups = len(present)
        _check_size(len(self.y), self.classes, self.groups)
        self.places = (torch.arange(self.classes)[:, None] + self.classes * present).flatten()

    def weights(self, rows: np.ndarray | slice = slice(None)) -> Tensor | None:
        return None if self._weight is None else self._weight[rows]

    def odds_for(self, of_label: Tensor) -> Tensor:
        """The factors under which these probabilities have the rows' shares of the labels.

        Training with class weights, or on other rows, shifts the probabilities of a model in this way.
        """
        weight = torch.ones_like(of_label[:, 0]) if self._weight is None else self._weight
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


def _trees_a_round(classes: int) -> int:
    return 1 if classes <= 2 else classes
