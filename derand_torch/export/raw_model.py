"""A distilled model together with its encoding, as integer arithmetic on raw columns.

Every format is written from this one description. Its terms are whole numbers whose sum stays below 2⁵³, so
a runtime may add them in any order and still get the model's own margin, bit for bit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from derand_torch.distillation.one_cut import Trees, Weights, plain
from derand_torch.encoding.features import Feature, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.export.raw_columns import UNSEEN, Categories, Column, Numbers, column_of
from derand_torch.fitting.boosted import trees as encoded
from derand_torch.kernels.forest import UNIT
from derand_torch.saving.model import Model

MOST_LOG_ODDS = 30.0
_MOST_STANDARD_SCORE = 1e6


@dataclass(frozen=True)
class Thresholds:
    """A number goes left up to and including the first edge, and changes sides above each edge.

    Most tests have one edge. With none, the test asks whether the number is present.
    """

    edges: tuple[float, ...]
    missing_goes_left: bool

    def goes_left(self, values: np.ndarray) -> np.ndarray:
        return np.where(
            np.isnan(values), self.missing_goes_left, np.searchsorted(self.edges, values) % 2 == 0
        )


@dataclass(frozen=True)
class Among:
    """A category goes left if it has one of these codes. An unseen one always goes right."""

    codes: tuple[int, ...]

    def goes_left(self, codes: np.ndarray) -> np.ndarray:
        return np.isin(codes, self.codes)


@dataclass(frozen=True)
class Leaf:
    value: int
    rows: int = 1  # of training


@dataclass(frozen=True)
class Split:
    column: int
    test: Thresholds | Among
    left: "Tree"
    right: "Tree"


Tree = Split | Leaf


@dataclass(frozen=True)
class Slope:
    """A linear model's term for a number, which is zero where the number is missing.

    The number is rounded to float32 if its `feature` is single. Then (number − mean) / scale · steps is
    clipped to ±limit, rounded to float32, rounded to the nearest whole number or the even one, and
    multiplied by weight.
    """

    column: int
    feature: Scalar
    steps: float
    limit: float
    weight: int


class Piece(NamedTuple):
    """For margins up to `end`, the log odds are `log_odds` + `slope` · (margin − `start`)."""

    end: float
    start: float
    log_odds: float
    slope: float


@dataclass(frozen=True)
class RawModel:
    """A row's margin is `unit` times the sum of the `trees` and `slopes`, less the `cut`.

    Above zero it gets the second of the `labels`. Its score is the logistic function of the first piece of
    the `link` that reaches its margin.
    """

    columns: list[Column]
    trees: list[Tree]
    slopes: list[Slope]
    unit: float
    cut: float
    link: list[Piece]
    labels: list[Any]
    is_linear: bool

    @cached_property
    def tests(self) -> dict[int, set[Any]]:
        """By column."""
        tests = defaultdict(set)
        for node in (node for tree in self.trees for node in nodes_of(tree)):
            if isinstance(node, Split):
                tests[node.column].add(node.test)
        return dict(tests)

    @property
    def used(self) -> list[int]:
        """The columns that the margin depends on."""
        return sorted({*self.tests, *(slope.column for slope in self.slopes)})

    def tested_codes(self, column: int) -> set[int]:
        """A category's other codes are all like an unseen one."""
        return {code for test in self.tests.get(column, ()) for code in test.codes}

    def tells_apart(self, column: int, first: int, second: int) -> bool:
        """Whether it matters which of two codes a category has."""
        return any((first in test.codes) != (second in test.codes) for test in self.tests.get(column, ()))

    def output_name(self, wanted: str) -> str:
        """The name of an output, which gives way to an input of that name."""
        taken = {column.name.lower() for column in self.columns}
        while wanted in taken:
            wanted = f"model_{wanted}"
        return wanted


def raw_model(model: Model, flag: str) -> RawModel:
    """`flag` names the format in a refusal."""
    distilled = plain(model.module, flag)
    if model.schema is None:
        raise DerandError(
            f"{flag} needs a model of raw columns, and this one was saved without a feature encoding. "
            "Use --onnx without --raw, which takes the numbers that the model takes."
        )
    scorer = distilled.scorer
    slopes: list[Slope] = []
    if isinstance(scorer, Trees):
        columns, trees = _forest(scorer, model.schema)
        unit = UNIT
    else:
        columns, trees, slopes = _linear(scorer, model.schema)
        unit = scorer.unit.item()

    constant = Leaf(sum(tree.value for tree in trees if isinstance(tree, Leaf)))
    trees = [*(tree for tree in trees if isinstance(tree, Split)), constant]
    link = _pieces(**distilled.link)
    is_linear = isinstance(scorer, Weights)
    raw = RawModel(columns, trees, slopes, unit, distilled.cut, link, model.schema.classes, is_linear)
    for place, column in enumerate(columns):
        if isinstance(column, Categories):
            raw.columns[place] = column.keeping(raw.tested_codes(place))
    _require_one_missing_value(raw, flag)
    return raw


def nodes_of(tree: Tree) -> Iterator[Tree]:
    """From the root down, left before right."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Split):
            waiting += [node.right, node.left]


def _by_column(schema: Schema) -> list[tuple[list[Feature], list[range]]]:
    """The encodings of each raw column, and their places in an encoded row."""
    found: dict[str, tuple[list[Feature], list[range]]] = defaultdict(lambda: ([], []))
    for feature, places in schema.placed_features():
        features, ranges = found[feature.column]
        features.append(feature)
        ranges.append(places)
    return list(found.values())


def _forest(scorer: Trees, schema: Schema) -> tuple[list[Column], list[Tree]]:
    """Each test is tried on one raw value of every kind, so no encoding needs a translation of its own."""
    spans = scorer.columns.spans()
    steps = scorer.steps.tolist()
    thresholds = defaultdict(set)  # by feature
    for split in (split for tree in scorer.trees for split in encoded.splits_of(tree)):
        if not isinstance(split.test, np.ndarray):
            thresholds[spans[split.column].start].add(split.test * steps[split.column])

    columns: list[Column] = []
    readings = {}  # by the trees' column: its raw column, and its value for each example of that
    for features, ranges in _by_column(schema):
        column = column_of(features, [thresholds[own.start] for own in ranges], schema.missing)
        offsets = {feature: offset for offset, feature in enumerate(chain(*ranges))}
        for place, span in enumerate(spans):
            if span.start in offsets:
                own = column.encoded[:, [offsets[feature] for feature in span]].astype(np.float64)
                readings[place] = len(columns), own @ np.arange(1, len(span) + 1) / steps[place]
        columns.append(column)

    rows = iter(scorer.leaf_rows.tolist())

    def translate(node: encoded.Node) -> Tree:
        if not isinstance(node, encoded.Split):
            return Leaf(round(node / UNIT), next(rows))
        place, values = readings[node.column]
        return _split(
            columns, place, encoded.goes_left(node, values), translate(node.left), translate(node.right)
        )

    return columns, [translate(tree) for tree in scorer.trees]


def _linear(scorer: Weights, schema: Schema) -> tuple[list[Column], list[Tree], list[Slope]]:
    """Standardised numbers have slopes. All other features of a column are looked up in one tree."""
    steps = scorer.grid.scale.double().numpy()
    weights = scorer.weight.numpy().copy()
    limit = 2.0**scorer.grid.bits
    columns: list[Column] = []
    trees = []
    slopes = []
    for place, (features, ranges) in enumerate(_by_column(schema)):
        columns.append(column := column_of(features, [()] * len(features), schema.missing))
        for feature, (first, *_) in zip(features, ranges, strict=True):
            if isinstance(column, Numbers) and isinstance(feature, Scalar) and weights[first]:
                own_limit = min(limit, _MOST_STANDARD_SCORE * steps[first])
                slopes.append(Slope(place, feature, steps[first], own_limit, int(weights[first])))
                weights[first] = 0
        own = list(chain(*ranges))
        terms = (column.encoded * steps[own]).clip(-limit, limit).round() @ weights[own]
        trees.append(_look_up(columns, place, terms, np.unique(terms)))
    return columns, trees, slopes


def _look_up(columns: list[Column], place: int, terms: np.ndarray, choices: np.ndarray) -> Tree:
    """The tree that gives a column's examples their `terms`, for those whose term is among the `choices`."""
    if len(choices) == 1:
        return Leaf(int(choices[0]))
    halves = np.array_split(choices, 2)
    return _split(
        columns, place, np.isin(terms, halves[0]), *(_look_up(columns, place, terms, h) for h in halves)
    )


def _split(columns: list[Column], place: int, goes_left: np.ndarray, left: Tree, right: Tree) -> Tree:
    """From the side that each of the column's examples takes."""
    if goes_left.all() or not goes_left.any():
        return left if goes_left[0] else right
    column = columns[place]
    is_number = isinstance(column, Numbers)
    if not goes_left[1] if is_number else goes_left[UNSEEN]:
        goes_left = ~goes_left
        left, right = right, left
    if isinstance(column, Numbers):
        edges = column.edges[np.diff(goes_left[1:])]
        return Split(place, Thresholds(tuple(edges.tolist()), bool(goes_left[0])), left, right)
    return Split(place, Among(tuple(np.flatnonzero(goes_left).tolist())), left, right)


def _pieces(margins: list[float], log_odds: list[float]) -> list[Piece]:
    """Beyond its ends the curve goes on at its overall slope."""
    overall = (log_odds[-1] - log_odds[0]) / (margins[-1] - margins[0])
    slopes = (np.diff(log_odds) / np.diff(margins)).tolist()
    first = Piece(margins[0], margins[0], log_odds[0], overall)
    return [first, *map(Piece, [*margins[1:], math.inf], margins, log_odds, [*slopes, overall])]


def _require_one_missing_value(raw: RawModel, flag: str) -> None:
    """`None` matters only if training had it. Otherwise it is just one more unseen value."""
    for place, column in enumerate(raw.columns):
        if not isinstance(column, Categories):
            continue
        if all(raw.tells_apart(place, column.none, other) for other in (column.missing, UNSEEN)):
            raise DerandError(
                f"The model tells None from NaN in column {column.name!r}, and {flag} has one missing "
                "value. Train it on X.fillna(np.nan), which has NaN for both."
            )
