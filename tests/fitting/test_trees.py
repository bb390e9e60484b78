"""The forest kernel against walking the trees, and against the library that grew them."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from derand_torch.fitting.boosted import boosting
from derand_torch.fitting.boosted.histogram_trees import histogram_trees
from derand_torch.fitting.boosted.trees import Split, compile_forest, given
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.heads import exact_softmax

COLUMNS = Columns(torch.tensor([0, 1, 7]), [[2, 5]])
GRID = np.arange(-4, 5) / 2  # rows lie on the thresholds too


def rows(random, count):
    x = random.choice(GRID, (count, 8))
    x[:, 2:7] = random.integers(6, size=(count, 1)) == np.arange(1, 6)  # code 0 is a level that is unseen
    return torch.tensor(x).float()


def grown(random, depth):
    if not depth or random.random() < 0.1:
        return random.integers(-1000, 1000) / 64
    column = int(random.integers(4))
    test = random.choice(6, 3, replace=False) if column == 3 else float(random.choice(GRID))
    return Split(column, test, grown(random, depth - 1), grown(random, depth - 1))


def walk(node, values):
    while isinstance(node, Split):
        value = values[node.column]
        node = node.left if (value in node.test if node.column == 3 else value <= node.test) else node.right
    return node


@pytest.mark.parametrize("depth", [0, 2, 7], ids=["only leaves", "one word", "several words"])
def test_the_sums_are_those_of_walking_each_tree(depth):
    random = np.random.default_rng(depth)
    outputs = [[grown(random, depth) for _ in range(count)] for count in (1, 6, 3)]
    x = rows(random, 300)
    values = np.c_[x[:, [0, 1, 7]], x[:, 2:7].numpy() @ np.arange(1, 6)]
    expected = [[sum(walk(tree, row) for tree in trees) for trees in outputs] for row in values]
    forest = compile_forest(outputs, COLUMNS)
    assert forest(x).tolist() == expected
    assert forest(x[:1]).tolist() == expected[:1]
    assert forest(x[:0]).shape == (0, 3)


def test_a_tree_given_a_code_decides_as_it_does_for_rows_with_that_code():
    random = np.random.default_rng(0)
    tree = grown(random, 6)
    for row in random.choice(GRID, (50, 3)):
        assert walk(given(tree, 3, 2), row) == walk(tree, [*row, 2])


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_our_booster_has_scikit_learns_scores_also_on_unseen_and_rare_categories(
    classes, is_large, monkeypatch
):
    if is_large:
        monkeypatch.setattr(boosting, "_ROWS_TO_REORDER", 500)
        monkeypatch.setattr(boosting, "_LEVEL_ROWS_TO_REORDER", 50)
    random = np.random.default_rng(0)
    x = rows(random, 1500)
    y = (x[:, 0] + 2 * x[:, 3] - x[:, 5] + torch.randn(1500)).round().long().numpy() % classes
    table = boosting.Table.of(x, COLUMNS, None)
    codes = table.values[:, 3]
    seen = (codes > 1) | ((codes == 1) & (np.arange(1500) < 30))
    ranks = boosting.Ranks(table[seen], y[seen])
    model = boosting._fit(ranks.of(table, seen), y[seen], 10)
    assert (model.is_categorical_ is not None) == is_large
    forest = compile_forest(histogram_trees(model, ranks.translate), COLUMNS)
    expected = model.decision_function(ranks.of(table, np.arange(1500)).values)
    assert forest(x).squeeze(1).numpy() == pytest.approx(expected, abs=1e-5)


def test_the_softmax_is_close_to_the_true_one():
    logits = torch.randn(500, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 20
    assert exact_softmax(logits).numpy() == pytest.approx(softmax(logits.numpy(), 1), abs=1e-6)
