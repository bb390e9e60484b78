"""A distilled forest as a LightGBM model file."""

import json
import math
import re
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError
from derand_torch.export.artifact import MARK, Answers, Artifact, Runner, contract
from derand_torch.export.raw_columns import UNSEEN, Categories, Numbers, as_days
from derand_torch.export.raw_model import Among, Leaf, RawModel, Split, Thresholds, Tree, nodes_of

_ZERO = float(np.float32(1e-35))  # LightGBM reads every smaller number as zero
_MOST_LEAVES = 300_000
# The bits of a split's `decision_type`.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_NAN_IS_MISSING = 8
_TYPES = {
    "number": "number",
    "boolean": "boolean, or 1 and 0",
    "date": "date, as a number of days since 1970-01-01 UTC",
    "category": "pandas category",
}
_OTHER_FORMATS = "Use --sql or --onnx --raw."

_Span = tuple[float, float, bool]  # values above the first up to the second, and whether missing ones too
_EVERYTHING: _Span = (math.nan, math.inf, True)  # no comparison with NaN holds, so it is no lower bound


def lightgbm_artifact(raw: RawModel) -> Artifact:
    _require_expressible(raw)
    names = _feature_names(raw)
    categories = {place: column for place, column in enumerate(raw.columns) if isinstance(column, Categories)}
    header = {
        "version": "v4",
        "written_by": MARK,
        "num_class": 1,
        "num_tree_per_iteration": 1,
        "label_index": 0,
        "max_feature_idx": len(names) - 1,
        "objective": "binary sigmoid:1",
        "feature_names": names,
        "feature_infos": ["none"] * len(names),
    }
    simple = _Simplifier(raw)
    trees = [_tree_fields(simple(tree, {}), raw) for tree in raw.trees]
    # The cut comes last, where it rounds the sum as the model's own subtraction does.
    trees.append(_tree_fields(Leaf(0), raw) | {"leaf_value": [-raw.cut]})
    cells = [[cell for cell, _ in column.spellings] for column in categories.values()]
    sections = [
        f"tree\n{_lines(header)}",
        *(f"Tree={number}\n{_lines(fields)}\n" for number, fields in enumerate(trees)),
        "end of trees\n",
        f"pandas_categorical:{json.dumps(cells)}\n",
    ]
    text = "\n".join(sections)
    stated = contract(
        raw,
        "Booster.predict takes a frame of exactly these columns, in this order. NaN is missing.",
        range(len(names)),
        _TYPES,
        f"With raw_score=True it gives the margin: {raw.labels[1]!r} above 0, and else {raw.labels[0]!r}.",
    )
    return Artifact(text.encode(), stated, "LightGBM", "lightgbm", partial(_start, text, raw), _ZERO)


def _require_expressible(raw: RawModel) -> None:
    if raw.is_linear:
        raise DerandError(f"--lightgbm writes trees, and this model is linear. {_OTHER_FORMATS}")
    for place, column in enumerate(raw.columns):
        if isinstance(column, Categories) and raw.tells_apart(place, column.missing, UNSEEN):
            raise DerandError(
                f"The model tells a missing value in column {column.name!r} from an unseen one, and LightGBM "
                "reads both as NaN. An imputer or a one-hot encoder does that, and so does dr.Classifier "
                "for an estimator that cannot take X as it is. Fit the estimator on numbers and pandas "
                f"categories alone, with dates as numbers. {_OTHER_FORMATS}"
            )


def _feature_names(raw: RawModel) -> list[str]:
    """Without the characters that LightGBM's text and JSON cannot hold. It takes columns by position."""
    names: dict[str, None] = {}
    for column in raw.columns:
        name = re.sub(r'[\s\x00-\x1f"\\,:=\[\]{}]', "_", column.name)
        while name in names or not name:
            name += "_"
        names[name] = None
    return list(names)


class _Simplifier:
    """Rewrites a tree so that each test of a number has one edge at most, as LightGBM's do.

    A test with more becomes several, which repeat its branches, less what no row can reach any more.
    """

    def __init__(self, raw: RawModel) -> None:
        self.raw = raw
        self.leaves = count(1)

    def __call__(self, node: Tree, spans: dict[int, _Span]) -> Tree:
        """`spans` has the values that can reach the node, by column."""
        if isinstance(node, Leaf):
            if next(self.leaves) > _MOST_LEAVES:
                raise DerandError(
                    f"In LightGBM this model would have over {_MOST_LEAVES:,} leaves. {_OTHER_FORMATS}"
                )
            return node
        column = self.raw.columns[node.column]
        if isinstance(node.test, Among) or not isinstance(column, Numbers):
            return Split(node.column, node.test, self(node.left, spans), self(node.right, spans))

        low, high, has_missing = spans.get(node.column, _EVERYTHING)
        every = _with_placeholders(node.test, column.placeholders)
        passed = sum(edge <= low for edge in every)
        edges = [edge for edge in every[passed:] if edge < high]
        lowest = node.right if passed % 2 else node.left
        of_missing = node.left if node.test.missing_goes_left else node.right
        if low >= high:
            return self(of_missing, spans)
        if not edges and (of_missing is lowest or not has_missing):
            return self(lowest, spans)

        edge = edges[0] if edges else high
        missing_goes_left = of_missing is lowest
        left = self(lowest, spans | {node.column: (low, edge, has_missing and missing_goes_left)})
        right = self(node, spans | {node.column: (edge, high, has_missing and not missing_goes_left)})
        return Split(node.column, Thresholds((edge,), missing_goes_left), left, right)


def _with_placeholders(test: Thresholds, placeholders: list[float]) -> list[float]:
    """Its edges, and two around each number that must join the missing values on the other side."""
    edges = set(test.edges)
    for number in placeholders:
        if test.goes_left(np.array(number)) != test.missing_goes_left:
            edges ^= {math.nextafter(number, -math.inf), number}
    return sorted(edges)


def _tree_fields(tree: Tree, raw: RawModel) -> dict[str, Any]:
    """Splits are numbered from 0 and leaves from -1. The counts of rows are what SHAP weighs branches by."""
    splits: list[dict[str, Any]] = []
    leaves: list[Leaf] = []
    sets: list[list[int]] = []
    repeats = pd.Series([id(node) for node in nodes_of(tree)]).value_counts().to_dict()
    counts: list[int] = []

    def add(node: Tree) -> tuple[int, int, float]:
        """Gives its number, its rows and their sum of values."""
        if isinstance(node, Leaf):
            leaves.append(node)
            counts.append(math.ceil(node.rows / repeats[id(node)]))
            return -len(leaves), counts[-1], counts[-1] * node.value * raw.unit
        number = len(splits)
        fields: dict[str, Any] = {"split_feature": node.column, "split_gain": 0}
        splits.append(fields)
        if isinstance(node.test, Among):
            fields |= {"threshold": len(sets), "decision_type": _CATEGORICAL | _NAN_IS_MISSING}
            sets.append(_bit_set(node.test, raw.columns[node.column]))
        else:
            kind = _NAN_IS_MISSING | _DEFAULT_LEFT * node.test.missing_goes_left
            fields |= {"threshold": node.test.edges[0], "decision_type": kind}
        fields["left_child"], left_rows, left_sum = add(node.left)
        fields["right_child"], right_rows, right_sum = add(node.right)
        rows = left_rows + right_rows
        total = left_sum + right_sum
        fields |= {"internal_value": total / rows, "internal_weight": rows, "internal_count": rows}
        return number, rows, total

    add(tree)
    fields: dict[str, Any] = {"num_leaves": len(leaves), "num_cat": len(sets)}
    fields |= {name: [split[name] for split in splits] for name in (splits[0] if splits else ())}
    fields |= {"leaf_value": [leaf.value * raw.unit for leaf in leaves]}
    fields |= {"leaf_weight": counts, "leaf_count": counts}
    if sets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, sets)]).tolist()
        fields["cat_threshold"] = [word for words in sets for word in words]
    return fields | {"is_linear": 0, "shrinkage": 1}


def _bit_set(test: Among, column: Any) -> list[int]:
    """One bit for each spelling that goes left, in words of 32."""
    bits = np.packbits(test.goes_left(np.array([code for _, code in column.spellings])), bitorder="little")
    words = np.pad(bits, (0, -len(bits) % 4)).view("<u4")
    return np.trim_zeros(words, "b").tolist() or [0]


def _lines(fields: dict[str, Any]) -> str:
    def spaced(value: Any) -> str:
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        return " ".join(map(str, value)) if is_list else str(value)

    return "".join(f"{name}={spaced(value)}\n" for name, value in fields.items())


def _start(text: str, raw: RawModel) -> Runner:
    from lightgbm import Booster

    booster = Booster(model_str=text)

    def run(frame: pd.DataFrame) -> Answers:
        frame = frame.copy()
        for column in raw.columns:
            if column.type == "category":
                frame[column.name] = frame[column.name].astype("category")
            elif column.type == "date":
                frame[column.name] = as_days(frame[column.name])
        margins = np.asarray(booster.predict(frame, raw_score=True, num_threads=1))
        return Answers(margins > 0, margins=margins)

    return run
