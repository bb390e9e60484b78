"""The model that a retrain starts from, and the same decisions from the new table's features."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.distillation.one_cut import Cut, Scorer, Trees, Weights
from derand_torch.encoding.features import Buckets, Feature, Levels, OneHot, Ranks, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.source import Source
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.boosted.trees import Node, Split, goes_left, splits_of
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.output import Output
from derand_torch.kernels.projection import Grid
from derand_torch.retraining.anchored import Anchor, Anchored
from derand_torch.retraining.recoding import Move, Moves, Recoding, moved_columns, moves_between
from derand_torch.tables.text import fold, fold_name

_COMMONEST = 20  # values of a category, of which the previous model should know some
_KEPT_TYPES = ("category", "number", "date")


@dataclass(frozen=True)
class Previous:
    module: Deterministic
    schema: Schema

    @staticmethod
    def of(module: Deterministic, schema: Schema | None) -> "Previous":
        """Refuses a model whose decisions do not follow from a row's features alone."""
        if schema is None:
            raise _refusal("was saved without the names of its columns")
        if module.members.output != Output("binary"):
            raise _refusal("does not decide between two classes")
        if schema.use_groups:
            raise _refusal("reads the group")
        if any(isinstance(part, Key) for part in module.modules()):
            raise _refusal("draws by a key")
        if not schema.features:
            raise _refusal("reads no column")
        return Previous(module, schema)

    def read_alike(self, source: Source) -> Source:
        """The table with the previous model's types and words for missing, since flips are counted on it."""
        if added := [word for word in source.missing if fold(word) not in map(fold, self.schema.missing)]:
            message = (
                f"The previous model does not read {added[0]!r} as missing, and this one does. Decisions may "
                "change in the rows that hold it, and those flips are not counted. `derand audit --against` "
                "counts them."
            )
            warnings.warn(message, DerandWarning, stacklevel=2)
        # A boolean may have become a count, which is read as exactly.
        types = {name: type for name, type in self.schema.input_types.items() if type in _KEPT_TYPES}
        return replace(source, earlier_types=types, missing=[*self.schema.missing, *added])

    def features_for(self, target: Target, table: pd.DataFrame) -> list[Feature]:
        """What the encoding of a `table` of feature columns with this `target` must keep."""
        old, new = self.schema.classes, target.classes
        if old != new and list(map(fold, old)) != list(map(fold, new)):
            raise DerandError(
                f"The previous model decides between {old}, and this one between {new}, of which the last is "
                "the positive label. Give the same labels and the same positive one."
            )
        known = {fold_name(name): cells for name, cells in table.items()}
        if absent := [column for column in self.schema.inputs if fold_name(column) not in known]:
            raise DerandError(
                f"The previous model reads the column {absent[0]!r}, which is no feature of this table, so "
                "its decisions cannot be kept. Give the column as a feature, or train without that model."
            )
        for feature in self.schema.features:
            cells = known[fold_name(feature.column)]
            if isinstance(feature, OneHot):
                _warn_if_respelled(feature, cells)
            elif isinstance(feature, Scalar | Ranks | Buckets):
                _require_type(feature, cells)
        return self._features_in_use()

    def _features_in_use(self) -> list[Feature]:
        """Without the edges that no test tells apart, which would pile up."""
        if not isinstance(self.module, Cut):
            return self.schema.features
        used: dict[int, list[int]] = defaultdict(list)
        for place, answers in _answers(self.module.scorer, self.schema):
            used[place].extend(np.flatnonzero(np.diff(answers[1:])))
        return [
            replace(feature, edges=[feature.edges[edge] for edge in sorted(set(used[span.start]))])
            if isinstance(feature, Ranks)
            else feature
            for feature, span in self.schema.placed_features()
        ]

    def on(self, schema: Schema, x: Tensor) -> Cut:
        """For the features of the wider `schema`, of which `x` are some rows."""
        cut = self.module if isinstance(self.module, Cut) else Cut(anchor_of(self.module, self.schema), 0.0)
        return Cut(_moved(cut.scorer, moves_between(self.schema, schema), x), cut.cut)


def anchor_of(model: Deterministic, schema: Schema) -> Anchor:
    return Anchor(model, Recoding.identity(schema), len(schema.feature_names))


def _refusal(reason: str) -> DerandError:
    return DerandError(
        f"The previous model {reason}, so a retrain cannot start from it. Train without a previous model, "
        "and bound churn() against a column of its decisions."
    )


def _warn_if_respelled(feature: OneHot, cells: pd.Series) -> None:
    """Flips are counted against the previous model's decisions on this table, not on the one that it had."""
    commonest = cells.dropna().value_counts().index[:_COMMONEST].astype(object)
    lenient = replace(feature, closed=False) if isinstance(feature, Levels) else feature
    one_hot, _ = lenient.encode(pd.Series(commonest, name=cells.name, dtype=object))
    named = [level for level in feature.levels if level is not None]
    if named and len(commonest) and not one_hot[:, : len(feature.levels)].any():
        message = (
            f"The previous model knows the column {feature.column!r} by values such as {named[0]!r}, and "
            f"none of this table's commonest, such as {commonest[0]!r}. If they are the same categories, "
            "spell them as before, or far more decisions may change than are counted."
        )
        warnings.warn(message, DerandWarning, stacklevel=4)


def _require_type(feature: Scalar | Ranks | Buckets, cells: pd.Series) -> None:
    try:
        feature.encode(cells)
    except DerandError as error:
        raise DerandError(
            f"The previous model reads the column {feature.column!r} as a {feature.type}, and must read this "
            f"table too. Write the column as before, or train without that model. {error}"
        ) from None


def _answers(scorer: Scorer, schema: Schema) -> Iterator[tuple[int, np.ndarray]]:
    """For each use of a ranked feature: its place, and what is made of each of its codes."""
    ranked = {span.start: each for each, span in schema.placed_features() if isinstance(each, Ranks)}
    if isinstance(scorer, Anchored):
        yield from _answers(scorer.scorer, schema)
        yield from _answers(scorer.anchor, schema)
    elif isinstance(scorer, Anchor):
        for span, table in zip(scorer.recoding.columns.spans(), scorer.recoding.tables, strict=True):
            if feature := ranked.get(span.start):
                yield span.start, table.numpy() if len(table) else np.arange(len(feature.edges) + 2)
    elif isinstance(scorer, Trees):
        spans = scorer.columns.spans()
        for split in (split for tree in scorer.trees for split in splits_of(tree)):
            if feature := ranked.get(place := spans[split.column].start):
                values = np.arange(len(feature.edges) + 2) * feature.step
                yield place, goes_left(split, values / scorer.steps[split.column].item())


def _moved(scorer: Scorer, moves: Moves, x: Tensor) -> Scorer:
    if isinstance(scorer, Anchored):
        return scorer.replace(scorer=_moved(scorer.scorer, moves, x), anchor=_moved(scorer.anchor, moves, x))
    if isinstance(scorer, Anchor):
        return scorer.replace(recoding=scorer.recoding.moved(moves), features=x.shape[1])
    if isinstance(scorer, Weights):
        return Weights.of(_moved_weights(scorer.coefficients, moves, x.shape[1]), Grid.fit(x), x)
    assert isinstance(scorer, Trees)
    columns, own = moved_columns(scorer.columns, moves)
    trees = [_moved_tree(tree, own, scorer.steps.tolist()) for tree in scorer.trees]
    return Trees.of(trees, columns, np.array([move.step for move in own]), x)


def _moved_weights(weights: Tensor, moves: Moves, width: int) -> Tensor:
    moved = weights.new_zeros(width)
    for span, move in moves.items():
        own = weights[span.start : span.stop]
        if own.any():
            by_code = torch.cat([own.new_zeros(1), own])
            new = own if move.values is None else by_code[move.values[1:].astype(int)]
            moved[move.span.start : move.span.stop] = new
    return moved


def _moved_tree(tree: Node, moves: list[Move], steps: list[float]) -> Node:
    if not isinstance(tree, Split):
        return tree
    test = tree.test
    if (values := moves[tree.column].values) is not None:
        codes = np.flatnonzero(goes_left(tree, values / steps[tree.column]))
        are_lowest = not len(codes) or codes[-1] == len(codes) - 1
        test = len(codes) - 0.5 if are_lowest else codes
    return Split(tree.column, test, *(_moved_tree(side, moves, steps) for side in (tree.left, tree.right)))
