"""Gradient-boosted logits for each class: the mean of a few models, each of which leaves out one fold.

The fold tells its model when to stop, and gets scores from a model that has not seen it. The mean has
learnt from every row, so nothing is fitted twice.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from derand_torch.fitting.boosted.histogram_trees import RawTest, histogram_trees
from derand_torch.fitting.boosted.trees import Node
from derand_torch.kernels.forest import LEAVES, Columns
from derand_torch.kernels.inputs import chunks
from derand_torch.progress import stage

FOLDS = 3
NEVER = -64.0  # the logit of a class that no row has

_BINS = 255
_RATE = 0.3
_PATIENCE = 5
_PENALTY = 2.0  # on a leaf's squared value
_LEAF_ROWS = 20
_LEVEL_ROWS = 10  # a category's rarer levels are not told apart
_ROWS_TO_REORDER = 10_000  # with fewer, a node holds too few rows to put levels in an order of its own
_LEVEL_ROWS_TO_REORDER = 500  # likewise, of a category's mean level
_FEWEST_TO_HOLD_OUT = 50
_ROUNDS_UNWATCHED = 8  # where no row is held out


@dataclass(frozen=True)
class Table:
    """Rows as the trees see them: `values` `[rows, columns]`, where a one-hot run is one column of codes."""

    columns: Columns
    values: np.ndarray
    weight: np.ndarray | None
    worth: float = 1.0  # of a row with a noisy target, in rows with a true one. Less makes the trees coarser

    @staticmethod
    def of(x: Tensor, columns: Columns, weight: Tensor | None) -> "Table":
        values = np.concatenate([columns(part.cpu()).float().numpy() for part in chunks(x)])
        for numbers in values.T[: len(columns.numbers)]:
            numbers[:] = _binned(numbers)
        return Table(columns, values, None if weight is None else weight.cpu().numpy())

    def __getitem__(self, rows: np.ndarray) -> "Table":
        return replace(
            self, values=self.values[rows], weight=None if self.weight is None else self.weight[rows]
        )

    def with_codes(self, codes: np.ndarray, count: int) -> "Table":
        """With one more category, whose `codes` are below `count`. It is no feature, so it has no place."""
        columns = Columns(self.columns.numbers, [*self.columns.runs, [0, count]])
        return Table(columns, np.column_stack([self.values, codes.astype(np.float32)]), self.weight)


class Ranks:
    """Puts each category's levels in one order, so that trees split it as they do a number.

    An order that is chosen again at every node, as scikit-learn's is, fits more noise. But it can follow
    a level's effect as that changes with other columns, so with enough rows it is the better one.
    """

    def __init__(self, table: Table, y: np.ndarray, ordered: Collection[int] = ()) -> None:
        """`y` are classes or, as floats, a regression's targets. The `ordered` columns keep their codes."""
        first = len(table.columns.numbers)
        self._by_column = {
            column: _ranks(table.values[:, column].astype(int), width + 1, y, table.weight)
            for column, (_, width) in enumerate(table.columns.runs, first)
            if column not in ordered
        }

    def of(self, table: Table, rows: np.ndarray) -> Table:
        """Those `rows`, with ranks in place of codes."""
        ranked = table[rows]
        for column, ranks in self._by_column.items():
            ranked.values[:, column] = ranks[ranked.values[:, column].astype(int)]
        return ranked

    def translate(self, test: RawTest) -> tuple[int, float | np.ndarray]:
        if test.threshold is None:
            assert test.left is not None and test.right is not None
            ranks = self._by_column[test.column]
            is_left = ~np.isin(ranks, test.right) if test.missing_goes_left else np.isin(ranks, test.left)
            return test.column, np.flatnonzero(is_left)
        if test.column not in self._by_column:
            return test.column, test.threshold
        return test.column, np.flatnonzero(self._by_column[test.column] <= test.threshold)


@stage("Boosting")
def boost(
    table: Table, y: np.ndarray, classes: int, fold: np.ndarray, most_trees: int, folds: int = FOLDS
) -> list[list[list[Node]]]:
    """For each of the first `folds` and each class, the trees that did not see it. All sum to the logit."""
    counts = np.ones(len(y), bool) if table.weight is None else table.weight > 0
    models = []
    for each in range(folds):
        held_out = counts & (fold == each) & (counts.sum() >= _FEWEST_TO_HOLD_OUT)
        held_out &= np.isin(y, y[counts & ~held_out])  # every model must learn every class
        models.append(_boost_once(table, y, classes, counts & ~held_out, held_out, most_trees, 1 / folds))
    return models


def _boost_once(
    table: Table,
    y: np.ndarray,
    classes: int,
    rows: np.ndarray,
    held_out: np.ndarray,
    most_trees: int,
    share: float,
) -> list[list[Node]]:
    present = np.unique(y[rows])
    outputs: list[list[Node]] = [[0.0 if label in present else NEVER * share] for label in range(classes)]
    if len(present) < 2:
        return outputs
    scored = present[1:] if len(present) == 2 else present  # of two classes, the first keeps the logit 0
    rounds = max(3, most_trees // len(scored))
    ranks = Ranks(table[rows], y[rows])
    if held_out.any():
        model = _fit(ranks.of(table, rows), y[rows], rounds, ranks.of(table, held_out), y[held_out])
        rounds = int(np.argmax(model.validation_score_))
    else:
        model = _fit(ranks.of(table, rows), y[rows], min(rounds, _ROUNDS_UNWATCHED))
    for label, trees in zip(scored, histogram_trees(model, ranks.translate, rounds, share), strict=True):
        outputs[label] = trees
    return outputs


def _ranks(codes: np.ndarray, levels: int, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    """Each level's place along the axis on which the levels' mean targets differ most."""
    rows = np.bincount(codes, minlength=levels)
    commonest = np.argsort(-rows, kind="stable")[: _BINS - 1]
    apart = commonest[rows[commonest] >= _LEVEL_ROWS]
    kind = np.full(levels, len(apart))  # all other levels are of one kind
    kind[apart] = np.arange(len(apart))

    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    place, value = (np.zeros(len(y), int), y) if y.dtype.kind == "f" else (y, 1)
    sums = np.zeros((len(apart) + 1, np.max(place) + 1))
    np.add.at(sums, (kind[codes], place), weight * value)
    sizes = np.bincount(kind[codes], weight, len(sums))[:, None]
    lift = (sums - sizes * sums.sum(0) / sizes.sum()) / (sizes + _LEVEL_ROWS)
    axis = np.linalg.eigh(lift.T @ (lift * sizes)).eigenvectors[:, -1]
    return np.argsort(np.argsort(lift @ axis, kind="stable"))[kind]


def _binned(numbers: np.ndarray) -> np.ndarray:
    """Each as the nearest of a few quantiles. scikit-learn would find its own in every fit, and slowly."""
    if len(np.unique(numbers)) <= _BINS:
        return numbers
    marks = np.unique(np.quantile(numbers, (np.arange(_BINS) + 0.5) / _BINS, method="nearest"))
    return marks[np.searchsorted((marks[1:].astype(float) + marks[:-1]) / 2, numbers)]


def _leaves(rows: int, worth: float) -> int:
    """More rows bear larger trees: 7 leaves for 1,500 rows, 13 for 20,000 and 30 for half a million."""
    fewest = 4 if worth == 1 else 3
    return min(2 * LEAVES, max(fewest, round((1.5 * rows * worth**2) ** 0.25)))


def _reordered(table: Table) -> list[int]:
    """The categories with enough rows for each node to order their levels anew. Two levels need none."""
    rows = len(table.values) * table.worth**2
    if rows < _ROWS_TO_REORDER:
        return []
    categories = range(len(table.columns.numbers), len(table.columns))
    most_levels = rows / _LEVEL_ROWS_TO_REORDER
    return [column for column in categories if 2 < len(np.unique(table.values[:, column])) <= most_levels]


def _fit(
    table: Table,
    y: np.ndarray,
    rounds: int,
    held_out: Table | None = None,
    held_out_y: np.ndarray | None = None,
) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = HistGradientBoostingClassifier(
        learning_rate=_RATE,
        max_iter=rounds,
        max_leaf_nodes=_leaves(len(y), table.worth),
        min_samples_leaf=min(round(_LEAF_ROWS / table.worth), max(1, len(y) // 10)),
        l2_regularization=_PENALTY / table.worth,
        categorical_features=_reordered(table) or None,
        early_stopping=held_out is not None,
        n_iter_no_change=_PATIENCE,
        random_state=0,  # it only draws the rows that a large table's bins are found on
    )
    # The penalty and the least leaf assume weights of about one.
    weight = None if table.weight is None else table.weight / table.weight.mean()
    if held_out is None:
        return model.fit(table.values, y, weight)
    return model.fit(
        table.values, y, weight, X_val=held_out.values, y_val=held_out_y, sample_weight_val=held_out.weight
    )
