"""Reads the boosted trees of scikit-learn, LightGBM and XGBoost. It imports neither of the last two."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logit
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier

from derand_torch.conversion.preprocessing import Step, Unconvertible
from derand_torch.fitting.boosted.histogram_trees import RawTest, Translation, histogram_trees
from derand_torch.fitting.boosted.trees import Node, Split

# The first versions that were not tested. A later one may store its trees in a way that would be misread.
_TOO_NEW = {"lightgbm": (5, 0), "sklearn": (1, 10), "xgboost": (3, 5)}
_LIGHTGBM_ZERO = float(np.float32(1e-35))
_LIGHTGBM_INFINITY = 1e300


@dataclass(frozen=True)
class Booster:
    """A test without `left` categories sends all but its `right` ones to the left.

    Attributes:
        trees: Gives the trees whose sums are the classes' logits, or with two classes the second's alone.
        roundings: What it does to a number before it compares it.
        missing: A number that it reads as missing.
        categories: By input, the values that it reads as 0, 1, ...
        whole: How it makes a category's code of any other number, if it does.
        closed: Whether it has no answer for a value that is not among its `categories`.
    """

    trees: Callable[[Translation], list[list[Node]]]
    roundings: tuple[Step, ...] = ()
    missing: float = np.nan
    categories: dict[int, list[Any]] = field(default_factory=dict)
    whole: Step | None = None
    closed: bool = False


def library_of(model: Any) -> set[str]:
    """The packages of its class and of those that it inherits from."""
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def is_booster(model: Any) -> bool:
    is_scikit_learns = isinstance(model, HistGradientBoostingClassifier | GradientBoostingClassifier)
    return is_scikit_learns or bool(library_of(model) & {"lightgbm", "xgboost", "catboost"})


def booster_of(model: Any, inputs: Any) -> Booster | None:
    """`inputs` are some rows as the model gets them, since their types decide how it reads them."""
    for library in sorted(library_of(model) & _TOO_NEW.keys()):
        if _version(library) >= (limit := _TOO_NEW[library]):
            raise Unconvertible(
                f"it is of {library} {sys.modules[library].__version__}, and only versions before "
                f"{limit[0]}.{limit[1]} are converted"
            )
    if isinstance(model, HistGradientBoostingClassifier):
        return Booster(partial(histogram_trees, model))
    if isinstance(model, GradientBoostingClassifier):
        return Booster(partial(_classic_trees, model), roundings=(_single,))
    if "lightgbm" in library_of(model):
        return _lightgbm(model, inputs)
    if "xgboost" in library_of(model):
        return _xgboost(model, inputs)
    return None


def _version(library: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))


def _classic_trees(model: GradientBoostingClassifier, translate: Translation) -> list[list[Node]]:
    if model.init not in (None, "zero"):
        raise Unconvertible("its trees start from another estimator's scores")
    link = 2 if model.loss == "exponential" else 1

    def read(tree: Any, node: int) -> Node:
        if tree.children_left[node] < 0:
            return link * model.learning_rate * float(tree.value[node, 0, 0])
        test = RawTest(int(tree.feature[node]), float(tree.threshold[node]), None, None, True)
        children = (read(tree, side[node]) for side in (tree.children_left, tree.children_right))
        return Split(*translate(test), *children)

    (baselines,) = model._raw_predict_init(np.zeros((1, model.n_features_in_))).tolist()
    return [
        [link * baseline, *(read(each.tree_, 0) for each in rounds)]
        for baseline, rounds in zip(baselines, model.estimators_.T, strict=True)
    ]


def _lightgbm(model: Any, inputs: Any) -> Booster:
    dump = model.booster_.dump_model()  # up to the best iteration
    objective, *settings = dump.get("objective", "custom").split()
    if objective not in ("binary", "multiclass", "cross_entropy"):
        raise Unconvertible(f"its objective is {objective}, and not the log loss")
    outputs = dump["num_tree_per_iteration"]
    factor = float(dict(setting.split(":") for setting in settings).get("sigmoid", 1))
    if dump["average_output"]:
        factor *= outputs / len(dump["tree_info"])

    def read(node: dict[str, Any], translate: Translation) -> Node:
        if node.get("leaf_const") is not None:
            raise Unconvertible("its leaves hold linear models")
        if "leaf_value" in node:
            return factor * node["leaf_value"]
        children = (read(node[side], translate) for side in ("left_child", "right_child"))
        return Split(*translate(_lightgbm_test(node)), *children)

    def trees(translate: Translation) -> list[list[Node]]:
        every = [read(tree["tree_structure"], translate) for tree in dump["tree_info"]]
        return [every[output::outputs] for output in range(outputs)]

    is_integer_array = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "iu"
    return Booster(
        trees,
        roundings=(_single, _tiny_as_zero) if is_integer_array else (_tiny_as_zero,),
        missing=0.0 if model.booster_.params.get("zero_as_missing") else np.nan,
        categories=dict(zip(_categories_in(inputs), dump["pandas_categorical"] or [], strict=False)),
        whole=np.trunc,
    )


def _lightgbm_test(node: dict[str, Any]) -> RawTest:
    column = node["split_feature"]
    threshold = node["threshold"]
    if node["decision_type"] == "==":
        return RawTest(column, None, np.array(str(threshold).split("||"), int), np.zeros(0), False)
    if threshold >= _LIGHTGBM_INFINITY:
        threshold = np.inf
    # Where training had no missing value, one is read as zero.
    missing_goes_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
    return RawTest(column, threshold, None, None, bool(missing_goes_left))


def _xgboost(model: Any, inputs: Any) -> Booster:
    booster = model.get_booster()
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective = learner["objective"]["name"]
    if objective not in ("binary:logistic", "multi:softprob", "multi:softmax"):
        raise Unconvertible(f"its objective is {objective}, and not the log loss")
    gradient_booster = learner["gradient_booster"]
    forest = gradient_booster.get("gbtree", gradient_booster)["model"]
    if "trees" not in forest or any(int(t["tree_param"]["size_leaf_vector"]) > 1 for t in forest["trees"]):
        raise Unconvertible("it is not made of trees with one number in each leaf")
    rounds = int(learner["attributes"].get("best_iteration", booster.num_boosted_rounds() - 1)) + 1
    used = forest["trees"][: forest["iteration_indptr"][rounds]]
    weights = (gradient_booster | forest).get("weight_drop", [1.0] * len(used))  # of DART, in either place
    baselines = np.array(json.loads(learner["learner_model_param"]["base_score"]), float)
    if objective == "binary:logistic":
        baselines = logit(baselines)
    baselines = np.broadcast_to(baselines, max(forest["tree_info"]) + 1)

    def trees(translate: Translation) -> list[list[Node]]:
        outputs: list[list[Node]] = [[baseline] for baseline in baselines.tolist()]
        for tree, output, weight in zip(used, forest["tree_info"], weights, strict=False):
            outputs[output].append(_xgboost_node(tree, 0, weight, translate))
        return outputs

    categories = _categories_in(inputs)
    if categories and _version("xgboost") >= (3, 1):  # which keeps those of training
        trained = booster.get_categories(export_to_arrow=True).to_arrow()
        for place, given in categories.items():
            if str(given).isascii() or _version("xgboost") >= (3, 4):  # before, it cuts names with accents
                categories[place] = trained[place][1].to_pylist()
    missing = 0.0 if sparse.issparse(inputs) else float(np.float32(model.missing))
    # An unseen category is an error to it, or else is taken for the next one in the alphabet.
    return Booster(trees, (_single,), missing, categories, whole=np.floor, closed=True)


def _xgboost_node(tree: dict[str, Any], node: int, weight: float, translate: Translation) -> Node:
    condition = float(np.float32(tree["split_conditions"][node]))
    if tree["left_children"][node] < 0:
        return weight * condition
    just_below = np.nextafter(condition, -np.inf)  # its test is <
    test = RawTest(tree["split_indices"][node], just_below, None, None, bool(tree["default_left"][node]))
    if tree["split_type"][node]:
        place = tree["categories_nodes"].index(node)
        right = tree["categories"][tree["categories_segments"][place] :][: tree["categories_sizes"][place]]
        test = test._replace(threshold=None, right=np.array(right))
    children = (tree[side][node] for side in ("left_children", "right_children"))
    return Split(*translate(test), *(_xgboost_node(tree, child, weight, translate) for child in children))


def _single(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(np.float64)


def _tiny_as_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) <= _LIGHTGBM_ZERO, 0.0, values)


def _categories_in(inputs: Any) -> dict[int, list[Any]]:
    return {
        place: dtype.categories.tolist()
        for place, dtype in enumerate(inputs.dtypes if isinstance(inputs, pd.DataFrame) else [])
        if isinstance(dtype, pd.CategoricalDtype)
    }
