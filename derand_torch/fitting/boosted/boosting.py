"""Gradient-boosted logits for each class, with the number of trees chosen on held-out rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from derand_torch.fitting.boosted.histogram_trees import RawTest, histogram_trees
from derand_torch.fitting.boosted.trees import Node
from derand_torch.kernels.forest import LEAVES, Columns
from derand_torch.kernels.inputs import chunks
from derand_torch.progress import stage

NEVER = -64.0  # the logit of a class that no row has

_BINS = 255
_MOST_CATEGORIES = _BINS - 1
_FAST_RATE = 0.25  # of the fit that finds how long to boost
_SLOW_RATE = 0.1  # of the fit on all rows
_HELD_OUT = 5  # one row in so many
_FEWEST_TO_HOLD_OUT = 50
_PATIENCE = 8
_LARGE_TABLE = 100_000


@dataclass(frozen=True)
class Table:
    """Rows as the trees see them: `values` `[rows, columns]`, where a one-hot run is one column of codes."""

    columns: Columns
    values: np.ndarray
    weight: np.ndarray | None

    @staticmethod
    def of(x: Tensor, columns: Columns, weight: Tensor | None) -> "Table":
        values = np.concatenate([columns(part.cpu()).float().numpy() for part in chunks(x)])
        for codes in values.T[len(columns.numbers) :]:
            rare = np.argsort(-np.bincount(codes.astype(int)), kind="stable")[_MOST_CATEGORIES:]
            codes[np.isin(codes, rare)] = np.nan
        if weight is None:
            return Table(columns, values, None)
        for numbers in values.T[: len(columns.numbers)]:
            numbers[:] = _binned(numbers)
        return Table(columns, values, weight.cpu().numpy())

    def __getitem__(self, rows: np.ndarray) -> "Table":
        return replace(
            self, values=self.values[rows], weight=None if self.weight is None else self.weight[rows]
        )

    def with_codes(self, codes: np.ndarray, count: int) -> "Table":
        """With one more category, whose `codes` are below `count`. It is no feature, so it has no place."""
        columns = Columns(self.columns.numbers, [*self.columns.runs, [0, count]])
        common = np.where(codes < _MOST_CATEGORIES, codes, np.nan).astype(np.float32)
        return Table(columns, np.column_stack([self.values, common]), self.weight)

    def translate(self, test: RawTest) -> tuple[int, float | np.ndarray]:
        if test.threshold is not None:
            return test.column, test.threshold
        assert test.left is not None and test.right is not None
        if not test.missing_goes_left:
            return test.column, test.left
        _, width = self.columns.runs[test.column - len(self.columns.numbers)]
        return test.column, np.setdiff1d(np.arange(width + 1), test.right)


@stage("Boosting")
def boost(
    table: Table, y: np.ndarray, classes: int, *, most_trees: int, refit: bool, seed: int
) -> list[list[Node]]:
    """Each class's trees. With `refit` they learn from every row, slowly; without, the trial's are kept."""
    if table.weight is not None:
        y = y[table.weight > 0]
        table = table[table.weight > 0]
    present = np.unique(y)
    outputs: list[list[Node]] = [[0.0 if label in present else NEVER] for label in range(classes)]
    if len(present) < 2:
        return outputs
    scored = present[1:] if len(present) == 2 else present  # of two classes, the first keeps the logit 0
    most_rounds = max(3, most_trees // len(scored))
    held_out = _held_out(y, seed)
    if not held_out.any():
        rounds = min(most_rounds, _PATIENCE)
        model = _fit(table, y, _FAST_RATE, rounds, seed)
    else:
        model = _fit(
            table[~held_out], y[~held_out], _FAST_RATE, most_rounds, seed, table[held_out], y[held_out]
        )
        rounds = int(np.argmax(model.validation_score_))
        if refit and rounds:
            rounds = math.ceil(rounds * _FAST_RATE / _SLOW_RATE)
            model = _fit(table, y, _SLOW_RATE, rounds, seed)
    for label, trees in zip(scored, histogram_trees(model, table.translate, rounds), strict=True):
        outputs[label] = trees
    return outputs


def _binned(numbers: np.ndarray) -> np.ndarray:
    """Each as the nearest of a few quantiles. With weights, scikit-learn takes seconds to find its own."""
    if len(np.unique(numbers)) <= _BINS:
        return numbers
    marks = np.unique(np.quantile(numbers, (np.arange(_BINS) + 0.5) / _BINS, method="nearest"))
    return marks[np.searchsorted((marks[1:].astype(float) + marks[:-1]) / 2, numbers)]


def _held_out(y: np.ndarray, seed: int) -> np.ndarray:
    """Marks every fifth row of each class, in a random order."""
    marks = np.zeros(len(y), bool)
    if len(y) >= _FEWEST_TO_HOLD_OUT:
        order = np.random.default_rng(seed).permutation(len(y))
        for label in np.unique(y):
            marks[order[y[order] == label][_HELD_OUT - 1 :: _HELD_OUT]] = True
    return marks


def _fit(
    table: Table,
    y: np.ndarray,
    rate: float,
    rounds: int,
    seed: int,
    held_out: Table | None = None,
    held_out_y: np.ndarray | None = None,
) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = HistGradientBoostingClassifier(
        learning_rate=rate,
        max_iter=rounds,
        max_leaf_nodes=LEAVES if len(y) < _LARGE_TABLE else 2 * LEAVES,
        min_samples_leaf=min(20, max(1, len(y) // 10)),
        l2_regularization=1.0,
        categorical_features=np.arange(len(table.columns)) >= len(table.columns.numbers),
        early_stopping=held_out is not None,
        n_iter_no_change=_PATIENCE,
        random_state=seed % 2**32,
    )
    # The penalty and the least leaf assume weights of about one.
    weight = None if table.weight is None else table.weight / table.weight.mean()
    if held_out is None:
        return model.fit(table.values, y, weight)
    return model.fit(
        table.values, y, weight, X_val=held_out.values, y_val=held_out_y, sample_weight_val=held_out.weight
    )
