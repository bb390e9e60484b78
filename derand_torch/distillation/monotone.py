"""The columns in which a score may only rise or only fall, and the proof that trees keep to that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from derand_torch.distillation.plain_trees import leaves_of
from derand_torch.encoding.features import Buckets, Ranks, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, nearest
from derand_torch.fitting.boosted.trees import Node, Split, goes_left, splits_of
from derand_torch.tables.text import find_columns, fold_name

_DIRECTIONS = ("1", "0", "-1")  # as text, which is how some arrive from a command line
_ByColumn = dict[int, np.ndarray]


@dataclass(frozen=True)
class Order:
    """Times `direction`, the score never falls as the one feature rises, or as the one of a run moves on.

    A missing value has no place in the order. It is the value 0 where `zero_is_missing`.
    """

    features: range
    direction: int
    zero_is_missing: bool = False

    @property
    def is_run(self) -> bool:
        return len(self.features) > 1


def directions_of(monotone: Any, columns: list[str]) -> dict[str, int]:
    """The user's setting, checked. A column of an array is named by its position."""
    if monotone is None:
        return {}
    if not isinstance(monotone, Mapping):
        raise DerandError(f"monotone maps columns to 1 or -1, as in {{'income': 1}}, not {monotone!r}.")
    for column, direction in monotone.items():
        if fold_name(column) not in map(fold_name, columns):
            raise DerandError(f"monotone names {column!r}, which is no feature. {nearest(column, columns)}")
        if str(direction).lstrip("+").removesuffix(".0") not in _DIRECTIONS:
            raise DerandError(
                f"monotone gives {column!r} the direction {direction!r}. Give 1 if a greater value may only "
                "raise the score, or -1 if it may only lower it."
            )
    found = zip(find_columns(map(str, monotone), columns), map(float, monotone.values()), strict=True)
    return {column: int(direction) for column, direction in found if direction}


def orders_of(directions: Mapping[str, int], schema: Schema) -> list[Order]:
    orders = []
    for feature, places in schema.placed_features():
        if not (direction := directions.get(feature.column)):
            continue
        require_order(feature.column, feature.type)
        if isinstance(feature, Scalar | Ranks):
            orders.append(Order(places[:1], direction, zero_is_missing=isinstance(feature, Ranks)))
        elif isinstance(feature, Buckets):
            runs = [range(place, place + 1) for place in places] if feature.cumulative else [places]
            orders += [Order(run, direction) for run in runs]
    return orders


def require_order(column: str, type: str) -> None:
    if type in ("category", "text"):
        raise DerandError(
            f"monotone names {column!r}, but that is read as {type}, which has no order. "
            "Give the column as numbers, or leave it out of monotone."
        )


def keeps_order(tree: Node, column: int, order: Order) -> bool:
    """Whether no row can move to a leaf on the wrong side of its own when only its `column` rises."""
    if all(split.column != column for split in splits_of(tree)):
        return True
    values = _telling_values(tree)
    if order.zero_is_missing:
        values[column] = values[column][values[column] > 0.5]
    everywhere = {each: np.ones(len(own), bool) for each, own in values.items()}
    boxes = _boxes(tree, values, everywhere)
    reach = {each: np.array([box[each] for box in boxes], float) for each in values}  # [leaves, values]
    own = reach.pop(column)
    can_follow = (own.cumsum(1) - own) @ own.T > 0
    for other in reach.values():
        can_follow &= other @ other.T > 0
    leaves = order.direction * np.array(leaves_of(tree))
    return not (can_follow & (leaves[:, None] > leaves)).any()


def _telling_values(tree: Node) -> _ByColumn:
    """By column, rising values that between them get every combination of answers from its tests."""
    found: dict[int, list[float]] = {}
    coded = {split.column for split in splits_of(tree) if isinstance(split.test, np.ndarray)}
    for split in splits_of(tree):
        tests = np.floor(split.test) if split.column in coded else np.array(split.test)
        found.setdefault(split.column, []).extend(np.add.outer(tests, [-1, 0, 1]).ravel())
    return {column: np.unique(own) for column, own in found.items()}


def _boxes(node: Node, values: _ByColumn, box: _ByColumn) -> list[_ByColumn]:
    """For each leaf and column, which of its `values` can reach the leaf."""
    if not isinstance(node, Split):
        return [box]
    is_left = goes_left(node, values[node.column])
    sides = ((node.left, is_left), (node.right, ~is_left))
    return [
        leaf
        for child, side in sides
        for leaf in _boxes(child, values, box | {node.column: box[node.column] & side})
    ]
