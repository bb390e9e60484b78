"""Operations on plain trees. Nodes and leaves are always listed from the root down, left before right."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from derand_torch.fitting.boosted.trees import Node, Split
from derand_torch.kernels.forest import UNIT

_LEAF = -1  # in place of a column
_THRESHOLD = -1  # in place of a number of codes


def nodes_of(tree: Node) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Split):
            waiting += [node.right, node.left]


def leaves_of(tree: Node) -> list[float]:
    return [node for node in nodes_of(tree) if not isinstance(node, Split)]


def scaled(tree: Node, factor: float) -> Node:
    if isinstance(tree, Split):
        return Split(tree.column, tree.test, scaled(tree.left, factor), scaled(tree.right, factor))
    return tree * factor


def merged(tree: Node, alike: Mapping[int, np.ndarray]) -> Node:
    """With the codes that are `alike`, by column, all sent the way of the first.

    >>> merged(Split(0, np.array([1, 3]), -1.0, 1.0), {0: np.array([3, 0])}).test
    array([0, 1, 3])
    """
    if not isinstance(tree, Split):
        return tree
    test = tree.test
    if (codes := alike.get(tree.column)) is not None:
        test = np.union1d(test, codes) if np.isin(codes[0], test) else np.setdiff1d(test, codes)
    return Split(tree.column, test, merged(tree.left, alike), merged(tree.right, alike))


def renumbered(tree: Node, places: Sequence[int]) -> Node:
    """With each column at its entry in `places`."""
    if not isinstance(tree, Split):
        return tree
    return Split(
        places[tree.column], tree.test, renumbered(tree.left, places), renumbered(tree.right, places)
    )


def packed(trees: Sequence[Node]) -> dict[str, Tensor]:
    """As flat arrays, which docs/format.md describes. Leaves are rounded to whole `UNIT`s."""
    nodes = [node for tree in trees for node in nodes_of(tree)]
    tests = [node.test for node in nodes if isinstance(node, Split)]
    sets = [test for test in tests if isinstance(test, np.ndarray)]
    code_counts = [len(test) if isinstance(test, np.ndarray) else _THRESHOLD for test in tests]
    arrays = {
        "column": np.array([node.column if isinstance(node, Split) else _LEAF for node in nodes], np.int32),
        "code_count": np.array(code_counts, np.int32),
        "threshold": np.array([test for test in tests if not isinstance(test, np.ndarray)], np.float64),
        "code": np.concatenate([np.zeros(0), *sets]).astype(np.int32),
        "leaf": np.array([round(node / UNIT) for node in nodes if not isinstance(node, Split)], np.int64),
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def unpacked(arrays: dict[str, Tensor]) -> list[Node]:
    """The inverse of `packed`.

    >>> unpacked(packed([Split(0, 1.5, -1.0, Split(1, np.array([2]), 0.5, 2.0)), 3.0]))
    [Split(column=0, test=1.5, left=-1.0, right=Split(column=1, test=array([2]), left=0.5, right=2.0)), 3.0]
    """
    columns, code_counts, thresholds, codes, leaves = (
        iter(arrays[name].tolist()) for name in ("column", "code_count", "threshold", "code", "leaf")
    )

    def read(column: int) -> Node:
        if column == _LEAF:
            return next(leaves) * UNIT
        count = next(code_counts)
        test = next(thresholds) if count == _THRESHOLD else np.fromiter(codes, np.int64, count)
        return Split(column, test, read(next(columns)), read(next(columns)))

    return [read(column) for column in columns]
