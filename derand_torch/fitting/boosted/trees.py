"""Decision trees in a form that belongs to no library, and their compilation to the forest kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from derand_torch.errors import DerandError
from derand_torch.kernels.forest import LEAVES, SLOTS, UNIT, Columns, Forest

MAX_MASK_BYTES = 2**29

_SLOT_OF_LEAF = 2 ** np.arange(LEAVES) % SLOTS


@dataclass(frozen=True)
class Split:
    """A row goes left if its `column` is at most `test`, or is among them if that is an array of codes."""

    column: int
    test: float | np.ndarray
    left: "Node"
    right: "Node"


Node = Split | float  # a leaf is its value


@dataclass(frozen=True)
class PlainForest:
    """Each output's trees. They test each of the `columns` after it is divided by its entry in `steps`."""

    outputs: Sequence[Sequence[Node]]
    columns: Columns
    steps: np.ndarray


def compile_forest(
    outputs: Sequence[Sequence[Node]], columns: Columns, steps: np.ndarray | None = None
) -> Forest:
    """The kernel that sums each output's trees. It reads only those `columns` that they split on."""
    steps = np.ones(len(columns)) if steps is None else steps
    edges = _edges([tree for trees in outputs for tree in trees]) or {0: np.zeros(0)}
    tops = {column: np.append(own, np.inf) for column, own in edges.items()}  # a value in each bin
    starts = np.cumsum([0, *map(len, tops.values())]).tolist()
    bins = {column: slice(*starts[place : place + 2]) for place, column in enumerate(tops)}
    words = [sum(words_of(tree) for tree in trees) for trees in outputs]
    if 2 * starts[-1] * sum(words) > MAX_MASK_BYTES:
        raise DerandError(f"The trees would take over {MAX_MASK_BYTES // 2**20} MB as tables. Use fewer.")

    masks = np.zeros((sum(words), starts[-1]), np.int16)
    values = np.zeros((sum(words), SLOTS))
    first_word = 0
    for tree in (tree for trees in outputs for tree in trees):
        leaves: list[float] = []
        forks = list(_forks(tree, leaves))
        for first_leaf in range(0, len(leaves), LEAVES):
            word = first_word + first_leaf // LEAVES
            held = leaves[first_leaf : first_leaf + LEAVES]
            values[word, _SLOT_OF_LEAF[: len(held)]] = np.round(np.array(held) / UNIT)
            masks[word] = 2 ** len(held) - 1
            for split, *sides in forks:
                left, right = (np.int16((side >> first_leaf) % 2**LEAVES) for side in sides)
                if left or right:
                    is_left = goes_left(split, tops[split.column])
                    masks[word, bins[split.column]] &= np.where(is_left, ~right, ~left)
        first_word = word + 1

    padded = np.full((len(tops), max(map(len, tops.values()))), np.inf)
    for row, (column, of_column) in zip(padded, tops.items(), strict=True):
        row[: len(of_column)] = of_column * steps[column]
    forest = Forest(
        _only(columns, list(tops)),
        torch.from_numpy(padded),
        torch.tensor(starts[:-1]),
        torch.from_numpy(masks.T.copy()),
        torch.from_numpy(values),
        words,
    )
    forest.plain = PlainForest(outputs, columns, steps)
    return forest


def given(node: Node, column: int, code: int) -> Node:
    """The tree for the rows whose category `column` holds `code`. It no longer reads that column."""
    if not isinstance(node, Split):
        return node
    if node.column == column:
        return given(node.left if code in np.atleast_1d(node.test) else node.right, column, code)
    return Split(node.column, node.test, given(node.left, column, code), given(node.right, column, code))


def splits_of(node: Node) -> Iterator[Split]:
    waiting = [node]
    while waiting:
        if isinstance(node := waiting.pop(), Split):
            yield node
            waiting += [node.left, node.right]


def words_of(tree: Node) -> int:
    """How many of the kernel's words the tree takes."""
    return sum(1 for _ in splits_of(tree)) // LEAVES + 1


def _edges(trees: Sequence[Node]) -> dict[int, np.ndarray]:
    """By column, in their order, the values at which some test changes its answer."""
    found: dict[int, set[float]] = defaultdict(set)
    for split in (split for tree in trees for split in splits_of(tree)):
        if isinstance(split.test, np.ndarray):
            found[split.column].update((split.test - 0.5).tolist(), (split.test + 0.5).tolist())
        else:
            found[split.column].add(split.test)
    return {column: np.array(sorted(found[column]), float) for column in sorted(found)}


def _forks(node: Node, leaves: list[float]) -> Iterator[tuple[Split, int, int]]:
    """Each split, with a bit for each leaf on its left and on its right. The leaves join `leaves` in turn."""
    if not isinstance(node, Split):
        leaves.append(node)
        return
    first = 1 << len(leaves)
    yield from _forks(node.left, leaves)
    middle = 1 << len(leaves)
    yield from _forks(node.right, leaves)
    yield node, middle - first, (1 << len(leaves)) - middle


def goes_left(split: Split, tops: np.ndarray) -> np.ndarray:
    """For each value, or each bin by its top."""
    if isinstance(split.test, np.ndarray):
        return (np.floor(tops)[:, None] == split.test).any(1)
    return tops <= split.test


def _only(columns: Columns, kept: list[int]) -> Columns:
    numbers = len(columns.numbers)
    runs = [columns.runs[column - numbers] for column in kept if column >= numbers]
    return Columns(columns.numbers[[column for column in kept if column < numbers]], runs)
