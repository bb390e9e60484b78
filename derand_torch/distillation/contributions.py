"""Each column's part in a distilled model's margin: its Shapley value against the training rows.

For trees these are the values of TreeSHAP (Lundberg et al. 2020), where a column that is left out sends a
row down both sides of a split, in the shares of training.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from derand_torch.distillation.one_cut import Scorer, Trees, Weights
from derand_torch.distillation.plain_trees import leaves_of
from derand_torch.fitting.boosted.trees import Node, Split, goes_left, splits_of

_BLOCK_NUMBERS = 2**22


def contributions(scorer: Scorer, x: Tensor, columns: Sequence[Sequence[int]]) -> tuple[np.ndarray, float]:
    """`[rows, columns]` for columns with these features, and the training rows' mean sum. They add up."""
    owner = {feature: column for column, features in enumerate(columns) for feature in features}
    parts = np.zeros((len(columns), len(x)))
    add = _add_trees if isinstance(scorer, Trees) else _add_weights
    return parts.T, add(scorer, x, owner, parts)  # type: ignore[arg-type]


def _add_weights(scorer: Weights, x: Tensor, owner: dict[int, int], parts: np.ndarray) -> float:
    terms = (scorer.grid.rounded(x) - scorer.mean) * scorer.coefficients
    for feature, column in owner.items():
        parts[column] += terms[:, feature].numpy()
    return (scorer.mean @ scorer.coefficients).item()


def _add_trees(scorer: Trees, x: Tensor, owner: dict[int, int], parts: np.ndarray) -> float:
    values = (scorer.columns(x) / scorer.steps).T.contiguous().numpy()
    owners = [owner.get(span[0], -1) for span in scorer.columns.spans()]
    leaf_rows = iter(scorer.leaf_rows.tolist())
    mean = 0.0
    for tree in scorer.trees:
        leaves = np.array(leaves_of(tree))
        rows = np.fromiter(leaf_rows, float, len(leaves))
        mean += leaves @ rows / rows.sum()
        used = sorted({owners[split.column] for split in splits_of(tree)})
        if not used:
            continue
        sides = list(_sides(tree, 0))
        players = [used.index(owners[split.column]) for split, *_ in sides]
        shares = np.ones((len(used), len(leaves)))
        for player, (_, left, right) in zip(players, sides, strict=True):
            for side in (left, right):
                shares[player, side] *= rows[side].sum() / rows[left.start : right.stop].sum()
        size = max(1, _BLOCK_NUMBERS // shares.size)
        for start in range(0, len(x), size):
            block = slice(start, start + size)
            answers = np.stack([goes_left(split, values[split.column, block]) for split, *_ in sides], axis=1)
            first, kind = _distinct(answers)  # most rows share their answers with many others
            follows = np.ones((len(first), *shares.shape), bool)
            for player, (_, left, right), is_left in zip(players, sides, answers[first].T, strict=True):
                follows[:, player, left] &= is_left[:, None]
                follows[:, player, right] &= ~is_left[:, None]
            parts[used, block] += _shapley(follows, shares, leaves).T[:, kind]
    return mean


def _sides(node: Node, first: int) -> Iterator[tuple[Split, slice, slice]]:
    """Each split with the leaves on its left and right, which are numbered from `first`."""
    if isinstance(node, Split):
        middle = first + len(leaves_of(node.left))
        yield node, slice(first, middle), slice(middle, middle + len(leaves_of(node.right)))
        yield from _sides(node.left, first)
        yield from _sides(node.right, middle)


def _distinct(answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of each kind, and each row's kind."""
    bits = np.ascontiguousarray(np.packbits(answers, axis=1))
    _, first, kind = np.unique(bits.view(f"V{bits.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return first, kind


def _shapley(follows: np.ndarray, shares: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """`[rows, players]`, from whether a player's tests lead a row to a leaf `[rows, players, leaves]`.

    `shares` are those of the training rows. A Shapley value is the mean, over t from 0 to 1, of the player's
    effect where each other one takes part with probability t. That is a polynomial, so quadrature is exact.
    """
    degree = (shares < 1).sum(0).max() - 1
    points, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    effects = follows - shares
    total = np.zeros(follows.shape)
    for t, weight in zip((points + 1) / 2, weights / 2, strict=True):
        factors = shares + t * effects
        total += weight * factors.prod(1, keepdims=True) / factors
    return (total * effects * leaves).sum(2)
