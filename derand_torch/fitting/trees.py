"""Decision trees in a form that belongs to no library, and their compilation to the forest kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from derand_torch.errors import DerandError
from derand_torch.kernels.forest import LEAVES, SLOTS, UNIT, Columns, Forest

MAX_MASK_BYTES = 2**29


@dataclass(frozen=True)
class Split:
    """A row goes left if its `column` is at most `test`, or is among them if that is an array of codes."""

    column: int
    test: float | np.ndarray
    left: "Node"
    right: "Node"


Node = Split | float  # a leaf is its value


def compile_forest(outputs: Sequence[Sequence[Node]], columns: Columns) -> Forest:
    """The kernel that sums each output's trees. It reads only those `columns` that they split on."""
    edges = _edges([tree for trees in outputs for tree in trees]) or {0: np.zeros(0)}
    tops = {column: np.append(own, np.inf) for column, own in edges.items()}  # a value in each bin
    starts = np.cumsum([0, *map(len, tops.values())]).tolist()
    bins = {column: slice(*starts[place : place + 2]) for place, column in enumerate(tops)}
    words = [sum(_words(tree) for tree in trees) for trees in outputs]
    if 2 * starts[-1] * sum(words) > MAX_MASK_BYTES:
        raise DerandError(f"The trees would take over {MAX_MASK_BYTES // 2**20} MB as tables. Use fewer.")

    masks = np.full((sum(words), starts[-1]), 2**LEAVES - 1, np.int16)
    values = np.zeros((sum(words), SLOTS))
    first_word = 0
    for tree in (tree for trees in outputs for tree in trees):
        used_bits: dict[int, int] = defaultdict(int)
        for number, (value, reachable) in enumerate(_leaves(tree, tops, {})):
            word = first_word + number // LEAVES
            bit = 1 << number % LEAVES
            used_bits[word] |= bit
            values[word, bit % SLOTS] = round(value / UNIT)
            for column, inside in reachable.items():
                masks[word, bins[column]][~inside] &= ~bit
        for word, bits in used_bits.items():
            masks[word] &= bits
        first_word += len(used_bits)

    padded = np.full((len(tops), max(map(len, tops.values()))), np.inf)
    for row, own in zip(padded, tops.values(), strict=True):
        row[: len(own)] = own
    return Forest(
        _only(columns, list(tops)),
        torch.from_numpy(padded),
        torch.tensor(starts[:-1]),
        torch.from_numpy(masks.T.copy()),
        torch.from_numpy(values),
        words,
    )


def given(node: Node, column: int, code: int) -> Node:
    """The tree for the rows whose category `column` holds `code`. It no longer reads that column."""
    if not isinstance(node, Split):
        return node
    if node.column == column:
        return given(node.left if np.isin(code, node.test) else node.right, column, code)
    return replace(node, left=given(node.left, column, code), right=given(node.right, column, code))


def _splits(node: Node) -> Iterator[Split]:
    if isinstance(node, Split):
        yield node
        yield from _splits(node.left)
        yield from _splits(node.right)


def _words(tree: Node) -> int:
    return sum(1 for _ in _splits(tree)) // LEAVES + 1


def _edges(trees: Sequence[Node]) -> dict[int, np.ndarray]:
    """By column, in their order, the values at which some test changes its answer."""
    found: dict[int, set[float]] = defaultdict(set)
    for split in (split for tree in trees for split in _splits(tree)):
        if isinstance(split.test, np.ndarray):
            found[split.column].update((split.test - 0.5).tolist(), (split.test + 0.5).tolist())
        else:
            found[split.column].add(split.test)
    return {column: np.array(sorted(found[column]), float) for column in sorted(found)}


def _leaves(
    node: Node, tops: dict[int, np.ndarray], reachable: dict[int, np.ndarray]
) -> Iterator[tuple[float, dict[int, np.ndarray]]]:
    """Each leaf's value and, for the columns on its path, the bins that lead to it."""
    if not isinstance(node, Split):
        yield node, reachable
        return
    top = tops[node.column]
    is_category = isinstance(node.test, np.ndarray)
    goes_left = np.isin(np.floor(top), node.test) if is_category else top <= node.test
    earlier = reachable.get(node.column, True)
    yield from _leaves(node.left, tops, reachable | {node.column: earlier & goes_left})
    yield from _leaves(node.right, tops, reachable | {node.column: earlier & ~goes_left})


def _only(columns: Columns, kept: list[int]) -> Columns:
    numbers = len(columns.numbers)
    runs = [columns.runs[column - numbers] for column in kept if column >= numbers]
    return Columns(columns.numbers[[column for column in kept if column < numbers]], runs)
