"""Folds the constraints' correction into the label's forest, as further trees.

The teacher's correction is a function of each row's probabilities of the groups. A small forest learns that
function from the features, and its scale and the cut are then solved for again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from derand_torch.distillation.monotone import Order, keeps_order
from derand_torch.distillation.one_cut import Trees
from derand_torch.distillation.plain_trees import merged, scaled
from derand_torch.distillation.steering import closeness
from derand_torch.distillation.task import Candidate, Task
from derand_torch.fitting.boosted.boosting import Ranks, Table
from derand_torch.fitting.boosted.histogram_trees import histogram_trees
from derand_torch.fitting.boosted.trees import Node, PlainForest, Split, compile_forest, splits_of
from derand_torch.kernels.forest import LEAVES, Columns
from derand_torch.kernels.heads import CellProbabilities, ScoreColumn, TreeLogits

CORRECTION_TREES = 20

_RATE = 0.4
_PARTS = 5  # runs of its trees that get a scale of their own. More would fit the noise of the counts
_MONOTONE_TREES = 120  # of a forest that takes the label's place
_MONOTONE_RATE = 0.2
_LEAST_LABEL_SCALE = 0.01  # beside a correction's, for the label's trees to keep their own leaves
_RIDGE = 1e-5
_SCORE_STEPS = 256
_SUREST_SCORE = 1e-6


@dataclass(frozen=True)
class Sum:
    trees: list[Node]
    sums: Tensor
    surprise: Tensor

    @property
    def scores(self) -> Tensor:
        return self.sums + self.surprise


def forest_candidates(task: Task, scorer: CellProbabilities, rounds: int) -> Iterator[Iterator[Candidate]]:
    """For each forest to start from, itself and then the results of `rounds` of correction.

    A monotone correction cannot take back any of the label trees' slope. So with monotone columns, the
    second start is a monotone forest that has learnt the whole corrected score.
    """
    plain, sums = _label_forest(scorer, task.x)
    label = Sum(margin_trees(plain), sums, task.surprise(sums, scorer.odds))
    is_users = isinstance(scorer.label, TreeLogits)
    read = {split.column for tree in label.trees for split in splits_of(tree)} if is_users else None
    corrector = ForestCorrector(task, plain, read)
    if not is_users:
        label = corrector.forest(corrector.merged(label.trees), label.surprise)
    if corrector.is_monotone(label.trees):
        yield corrector.candidates(label, rounds, "the label's trees")
    if task.orders:
        yield corrector.candidates(
            corrector.relearnt(label), rounds, "monotone trees in place of the label's"
        )


def label_trees(scorer: CellProbabilities, x: Tensor) -> Trees:
    plain, _ = _label_forest(scorer, x)
    return Trees.of(margin_trees(plain), plain.columns, plain.steps, x)


def margin_trees(plain: PlainForest) -> list[Node]:
    """Those that add up to the log odds of the second of two labels, which are the first two outputs."""
    negative, positive = plain.outputs[:2]
    return [tree for tree in (*positive, *(scaled(tree, -1) for tree in negative)) if tree != 0.0] or [0.0]


class ForestCorrector:
    """Grows trees on the label forest's columns, of which it may use those in `read`, or else all."""

    def __init__(
        self, task: Task, plain: PlainForest, read: set[int] | None, count: int = CORRECTION_TREES
    ) -> None:
        self.task = task
        self.count = count
        runs = [order.features for order in task.orders if order.is_run]
        added = [[run.start, len(run)] for run in runs if run not in plain.columns.spans()]
        self.columns = Columns(plain.columns.numbers, plain.columns.runs + added)
        self.steps = np.concatenate([plain.steps, np.ones(len(added))])
        spans = self.columns.spans()
        by_span: dict[range, Order] = {order.features: order for order in task.orders}
        self.orders = {column: by_span[span] for column, span in enumerate(spans) if span in by_span}
        # A run is monotone only if it is read whole.
        self.pieces = {spans.index(range(feature, feature + 1)) for run in runs for feature in run}
        self.unread = [
            column
            for column, span in enumerate(spans)
            if column in self.pieces or span[0] in task.unread or (read is not None and column not in read)
        ]
        self.blanks = {
            column: _commonest_first(task.blanks[span], task.x[task.sample, span.start : span.stop])
            for column, span in enumerate(spans)
            if span in task.blanks and column >= len(self.columns.numbers)
        }

    def merged(self, trees: Sequence[Node]) -> list[Node]:
        """With unseen and missing categories alike, since a LightGBM file cannot tell them apart."""
        return [merged(tree, self.blanks) for tree in trees]

    def forest(self, trees: list[Node], surprise: Tensor) -> Sum:
        return Sum(trees, compile_forest([trees], self.columns, self.steps)(self.task.x)[:, 0], surprise)

    def candidates(self, forest: Sum, rounds: int, origin: str) -> Iterator[Candidate]:
        own = len(forest.trees)
        for done in range(rounds + 1):
            forest = self.corrected(forest) if done else forest
            note = f"{origin}, and {len(forest.trees) - own} more for the constraints" if done else origin
            yield Candidate(partial(self.scorer, forest), forest.sums, forest.surprise, note)

    def is_monotone(self, trees: Sequence[Node]) -> bool:
        if any(split.column in self.pieces for tree in trees for split in splits_of(tree)):
            return False
        return all(keeps_order(tree, *ordered) for ordered in self.orders.items() for tree in trees)

    def scorer(self, forest: Sum) -> Trees:
        return Trees.of(forest.trees, self.columns, self.steps, self.task.x[self.task.sample])

    def corrected(self, forest: Sum) -> Sum:
        scale, shift = self.target(forest)
        baseline, *trees = self.regress(shift, scale * forest.sums + shift, self.count, _RATE)
        runs = [trees[run[0] : run[-1] + 1] for run in np.array_split(np.arange(len(trees)), _PARTS)]
        sums = torch.column_stack([forest.sums, compile_forest(runs, self.columns, self.steps)(self.task.x)])
        parts = torch.column_stack([sums, torch.ones(len(sums))])
        parts[:, 0] += forest.surprise
        start = torch.tensor([scale, *[1.0] * _PARTS, baseline], dtype=torch.float64)
        is_floored = torch.tensor([True, *[bool(self.orders)] * _PARTS, False])
        factors = self.task.steering.steer(parts, start, is_floored, radius=0.5)
        spreads = parts[:, :-1].std(0)
        largest = (factors[:-1].abs() * spreads / spreads[0]).nan_to_num(0.0, 0.0).max().item()
        factors /= max(factors[0].item(), _LEAST_LABEL_SCALE * largest) or 1.0
        *scales, offset = factors.tolist()
        pairs = zip([forest.trees, *runs], scales, strict=True)
        kept = [scaled(tree, own) for run, own in pairs if own for tree in run]
        return Sum([*kept, offset], sums @ factors[:-1] + offset, scales[0] * forest.surprise)

    def relearnt(self, forest: Sum) -> Sum:
        scale, shift = self.target(forest)
        margins = scale * forest.sums + shift
        trees = self.regress(margins, margins, _MONOTONE_TREES, _MONOTONE_RATE)
        return self.forest(trees, scale * forest.surprise)

    def target(self, forest: Sum) -> tuple[float, Tensor]:
        """The teacher's margins, as a scale for the forest and a shift.

        The scale is the one at which the groups' probabilities best explain the shift near the cut.
        """
        teacher = self.task.teacher
        assert teacher is not None
        parts = self.task.with_groups(forest.scores)
        weight = closeness(teacher) * self.task.steering.weight
        weighted = parts * (weight / weight.sum())[:, None]
        moments = weighted.T @ parts + _RIDGE * torch.eye(parts.shape[1])
        scale = max(0.0, torch.linalg.solve(moments, teacher @ weighted)[0].item())
        return scale, teacher - scale * forest.scores

    def regress(self, target: Tensor, margins: Tensor, count: int, rate: float) -> list[Node]:
        """A constant, and then `count` trees."""
        from sklearn.ensemble import HistGradientBoostingRegressor

        rows = self.task.sample
        weight = closeness(margins[rows]) * self.task.weight[rows]
        table = Table.of(self.task.x[rows], self.columns, weight / weight.mean())
        ranks = Ranks(table, target[rows].numpy(), ordered=self.orders)
        values = ranks.of(table, np.arange(len(weight))).values / self.steps
        values[:, self.unread] = 0
        directions = np.zeros(len(self.columns), int)
        directions[list(self.orders)] = [order.direction for order in self.orders.values()]
        model = HistGradientBoostingRegressor(
            learning_rate=rate,
            max_iter=count,
            max_leaf_nodes=LEAVES,
            min_samples_leaf=min(20, max(1, len(values) // 10)),
            categorical_features=None,
            monotonic_cst=directions,
            early_stopping=False,
            random_state=0,
        )
        (trees,) = histogram_trees(model.fit(values, target[rows].numpy(), table.weight), ranks.translate)
        return self.merged(trees)


def _commonest_first(codes: list[int], one_hot: Tensor) -> np.ndarray:
    rows = one_hot.sum(0).tolist()
    counts = [len(one_hot) - sum(rows), *rows]
    return np.array(sorted(codes, key=lambda code: -counts[code]))


def _label_forest(scorer: CellProbabilities, x: Tensor) -> tuple[PlainForest, Tensor]:
    """The label model as trees, and its log odds for these rows."""
    forest = scorer.forest
    if isinstance(scorer.label, TreeLogits):
        forest = scorer.label.forest
    elif isinstance(scorer.label, ScoreColumn):
        columns = forest.plain.columns
        forest = compile_forest([[0.0], [_staircase(scorer.label, columns, x)]], columns)
    logits = forest(x)
    return forest.plain, logits[:, 1] - logits[:, 0]


def _staircase(label: ScoreColumn, columns: Columns, x: Tensor) -> Node:
    """One tree for the log odds of a column of probabilities. Its steps are fine in rank and in size."""
    values, first = np.unique(x[:, label.feature].double().numpy(), return_index=True)
    log_odds = label(x[first])[:, 1].logit(_SUREST_SCORE).numpy()
    marks = (
        np.linspace(0, len(values) - 1, _SCORE_STEPS),
        np.linspace(log_odds[0], log_odds[-1], _SCORE_STEPS),
    )
    starts = np.union1d(marks[0].astype(int), np.searchsorted(log_odds[:-1], marks[1]))
    levels = np.add.reduceat(log_odds, starts) / np.diff(starts, append=len(values))
    column = columns.numbers.tolist().index(label.feature)

    def between(low: int, high: int) -> Node:
        if high - low == 1:
            return float(levels[low])
        middle = (low + high) // 2
        threshold = float(values[starts[middle] - 1] + values[starts[middle]]) / 2
        return Split(column, threshold, between(low, middle), between(middle, high))

    return between(0, len(starts))
