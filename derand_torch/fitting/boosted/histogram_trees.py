"""Reads the trees of scikit-learn's `HistGradientBoostingClassifier`, from its private attributes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from derand_torch.fitting.boosted.trees import Node, Split


class RawTest(NamedTuple):
    """A node's question about the model's own input `column`. What is not asked about is `missing`."""

    column: int
    threshold: float | None  # numbers up to it go left
    left: np.ndarray | None  # or else these categories go left,
    right: np.ndarray | None  # and these go right
    missing_goes_left: bool


# To the `column` and `test` of a `Split`, which speak of the encoded features.
Translation = Callable[[RawTest], tuple[int, float | np.ndarray]]


def histogram_trees(
    model: Any, translate: Translation, rounds: int | None = None, scale: float = 1.0
) -> list[list[Node]]:
    """For each of the model's outputs, its baseline and the trees of its first `rounds`, times `scale`."""
    is_category = (
        np.zeros(model.n_features_in_, bool) if model.is_categorical_ is None else model.is_categorical_
    )
    column_at = np.argsort(~is_category, kind="stable").tolist()  # the model moves categories to the front
    categories = model._preprocessor.named_transformers_["encoder"].categories_ if is_category.any() else []

    def read(predictor: Any, nodes: list[dict[str, Any]], index: int) -> Node:
        node = nodes[index]
        if node["is_leaf"]:
            return scale * node["value"]
        place = node["feature_idx"]
        test = RawTest(column_at[place], node["num_threshold"], None, None, bool(node["missing_go_to_left"]))
        if node["is_categorical"]:
            known = categories[place][categories[place] == categories[place]]  # without NaN
            bitset = predictor.raw_left_cat_bitsets[node["bitset_idx"]]
            goes_left = (
                np.unpackbits(bitset.astype("<u4").view(np.uint8), bitorder="little")[: len(known)] > 0
            )
            test = test._replace(threshold=None, left=known[goes_left], right=known[~goes_left])
        children = (read(predictor, nodes, node[side]) for side in ("left", "right"))
        return Split(*translate(test), *children)

    outputs: list[list[Node]] = [
        [scale * baseline] for baseline in model._baseline_prediction.ravel().tolist()
    ]
    for predictors in model._predictors[:rounds]:
        for trees, predictor in zip(outputs, predictors, strict=True):
            names = predictor.nodes.dtype.names
            trees.append(
                read(predictor, [dict(zip(names, row, strict=True)) for row in predictor.nodes.tolist()], 0)
            )
    return outputs
