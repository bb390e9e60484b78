"""What training learned about a table, saved with the model and applied to new rows."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.attributes import Attribute
from derand_torch.encoding.derived import Derived, banded, label_column
from derand_torch.encoding.features import ENCODINGS, Category, Feature, Levels, OneHot, Ranks, Scalar
from derand_torch.encoding.frames import as_frame
from derand_torch.encoding.small_batches import ordinary_blocks
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.rates.labels import GROUP as GROUP
from derand_torch.tables.header import is_numbered
from derand_torch.tables.missing_words import without_words
from derand_torch.tables.numerals import plainly
from derand_torch.tables.options import DETECT, ReadOptions
from derand_torch.tables.reader import read_chunks
from derand_torch.tables.text import cell, column_of, find_columns, fold, fold_name
from derand_torch.tables.values import parse_numbers, to_keys

# Format 1 has no such fields, so each is written only where it is in use.
_FORMAT_2_FIELDS = ("weight", "missing")
_FORMAT_3_FIELDS = ("mark", "exact", "closed")  # of features
_HINTS = ("words",)
_UNKNOWN = "Missing values, or ones unseen or rare in training, are encoded as unknown"
_FAR = "Values lie far outside the range of training, so check their unit"


@dataclass
class Schema:
    target: Target
    features: list[Feature]
    attributes: dict[str, Attribute] = field(default_factory=dict)
    references: list[str] = field(default_factory=list)
    derived: dict[str, Derived] = field(default_factory=dict)
    use_groups: bool = False
    key: str | None = None
    headerless: list[str] = field(default_factory=list)  # the columns of a file with no header
    weight: str | None = None
    missing: list[str] = field(default_factory=list)  # further words that mean missing
    group_probabilities: list[str] = field(default_factory=list)  # columns, which also name the groups

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the later fields."""
        vars(self).update(vars(Schema(**state)))

    @property
    def format_version(self) -> int:
        """The oldest saved format that can hold this schema."""
        if any(getattr(feature, name, None) for feature in self.features for name in _FORMAT_3_FIELDS):
            return 3
        if banded(self.derived) or self.group_probabilities:
            return 3
        names = [*self.target.codes]
        names += [level for each in self.features if isinstance(each, Category) for level in each.levels]
        names += [
            part for each in self.attributes.values() for name in each.codes for part in name.split(" & ")
        ]
        # A reader of format 1 respells every number, so it would never find a code such as `01`.
        has_codes = any(fold(plainly(name)) != fold(name) for name in names)
        has_fields = any(getattr(self, name) for name in _FORMAT_2_FIELDS)
        has_encodings = any(isinstance(feature, Levels | Ranks) for feature in self.features)
        return 2 if has_codes or has_fields or has_encodings or is_numbered(self.headerless) else 1

    @property
    def kind(self) -> str:
        return self.target.kind

    @property
    def classes(self) -> list:
        return [] if self.kind == "regression" else self.target.classes

    @property
    def levels(self) -> dict[str, list[str]]:
        references = {name: [str(label) for label in self.target.classes] for name in self.references}
        probable = {GROUP: self.group_probabilities} if self.group_probabilities else {}
        return {name: attribute.levels for name, attribute in self.attributes.items()} | probable | references

    @property
    def feature_names(self) -> list[str]:
        names = [name for feature in self.features for name in feature.names]
        groups = [f"{GROUP}={level}" for level in self.levels[GROUP]] if self.use_groups else []
        return names + groups or ["constant"]

    @property
    def group_features(self) -> list[int]:
        width = len(self.feature_names)
        return list(range(width - len(self.levels[GROUP]), width)) if self.use_groups else []

    @property
    def input_types(self) -> dict[str, str]:
        """The raw columns needed to predict, each a number, category, boolean, date or text."""
        types = {feature.column: feature.type for feature in self.features}
        for name in self.attributes[GROUP].columns if self.use_groups else []:
            numeric = name in self.derived and self.derived[name].rule in ("above", "clip", "bands")
            types.setdefault(self.raw_column(name), "number" if numeric else "category")
        if self.key:
            types.setdefault(self.key, "text")
        return types

    @property
    def inputs(self) -> list[str]:
        return list(self.input_types)

    @property
    def label_inputs(self) -> list[str]:
        """The raw columns of the label, and then of the groups and earlier decisions."""
        sliced = [name for attribute in self.attributes.values() for name in attribute.columns]
        sliced += self.group_probabilities
        return list(dict.fromkeys(map(self.raw_column, [self.target.column, *sliced, *self.references])))

    def raw_column(self, name: str) -> str:
        """The column that `name` is derived from, or else `name` itself."""
        return self.derived[name].column if name in self.derived else name

    def parts_of(self, name: str) -> list[str]:
        """The columns whose intersection a rate means by `name`."""
        return self.attributes[name].columns if name in self.attributes else [name]

    def placed_features(self) -> Iterator[tuple[Feature, range]]:
        """Each feature with its places in an encoded row."""
        end = 0
        for feature in self.features:
            start, end = end, end + len(feature.names)
            yield feature, range(start, end)

    @property
    def features_by_column(self) -> dict[str, list[int]]:
        """The places of each raw column's features."""
        columns: dict[str, list[int]] = {}
        for feature, places in self.placed_features():
            columns.setdefault(feature.column, []).extend(places)
        if self.use_groups:
            raw = map(self.raw_column, self.attributes[GROUP].columns)
            columns.setdefault(" & ".join(raw), []).extend(self.group_features)
        return columns

    def read(
        self, path: str | Path, options: ReadOptions = DETECT, labelled: bool = False
    ) -> Iterator[pd.DataFrame]:
        """A file's chunks. The sheet and the header are found by the inputs, and if `labelled` the labels."""
        expected = self.inputs + self.label_inputs if labelled else self.inputs
        return read_chunks(path, options, expected=expected, headerless=self.headerless)

    def encode(self, frame: Any) -> tuple[Tensor, Tensor | None]:
        """Features [rows, d] as float32, and the int64 key of each row if the model has one."""
        frame = self.named(frame)
        x, unseen = self.feature_matrix(frame)
        warn_of_unseen(unseen)
        return torch.from_numpy(x), self.keys(frame)

    def named(self, rows: Any) -> pd.DataFrame:
        """Any table as a frame. Its columns go by position if they have no names, or had none in training."""
        inputs = self.inputs
        frame = as_frame(rows, inputs)
        by_position = not self.headerless and inputs == list(map(str, range(frame.shape[1])))
        return frame.set_axis(inputs, axis=1) if by_position and set(frame) != set(inputs) else frame

    def keys(self, frame: pd.DataFrame) -> Tensor | None:
        return torch.from_numpy(to_keys(column_of(frame, self.key))) if self.key else None

    def weights(self, frame: pd.DataFrame) -> Tensor | None:
        """Each row's float64 weight, if the model was trained with weights and the frame has them."""
        if not self.weight or fold_name(self.weight) not in map(fold_name, frame.columns):
            return None
        column = column_of(frame, self.weight)
        weights, _ = parse_numbers(column)
        if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
            raise DerandError(f"{cell(column, wrong)}, but a weight is a number of 0 or more. Correct it.")
        if len(weights) and not weights.any():
            raise DerandError(f"{cell(column, weights == 0)}, and no weight is above 0. Correct the weights.")
        return torch.tensor(weights)

    def feature_matrix(self, frame: pd.DataFrame) -> tuple[np.ndarray, Counter[tuple[str, str]]]:
        """The features, and how many cells training has not prepared for, by reason and column."""
        if not isinstance(frame, pd.DataFrame):
            raise DerandError(f"Expected a pandas DataFrame with named columns, not {type(frame).__name__}.")
        inputs = self.inputs
        found = dict(zip(inputs, find_columns(inputs, frame.columns.tolist()), strict=True))
        frame = with_missing(frame, [name for name in found.values() if name != self.key], self.missing)
        # Filled a feature at a time, which is fast only when each feature is contiguous.
        x = np.zeros((len(self.feature_names), len(frame)), np.float32)
        unseen: Counter[tuple[str, str]] = Counter()
        ordinary = ordinary_blocks(self.features, frame, found)
        for index, (feature, places) in enumerate(self.placed_features()):
            if index in ordinary:
                x[places.start : places.start + len(ordinary[index])] = ordinary[index]
                continue
            block, unknown = feature.encode(frame[found[feature.column]])
            x[places.start : places.stop] = block.T
            unseen[_UNKNOWN, feature.column] = int(np.count_nonzero(unknown))
            if isinstance(feature, Scalar):
                unseen[_FAR, feature.column] = int(np.count_nonzero(feature.far(block)))
        if self.use_groups:
            columns = [label_column(frame, name, self.derived) for name in self.parts_of(GROUP)]
            x[
                self.group_features[0] + self.attributes[GROUP].encode_known(columns), np.arange(len(frame))
            ] = 1
        return np.ascontiguousarray(x.T), +unseen

    def decode(self, decisions: Tensor) -> np.ndarray:
        """Class indices as the user's labels, or regression values in the target's units."""
        return self.target.decode(decisions.detach().cpu().numpy())

    def to_json(self, hints: bool = False) -> dict[str, Any]:
        """`hints` change no decision, and only format 3 has them."""
        features = [{"encoding": type(feature).__name__, **asdict(feature)} for feature in self.features]
        features = [fields if hints else fields | dict.fromkeys(_HINTS) for fields in features]
        features = [_in_use(fields, _FORMAT_3_FIELDS + _HINTS) for fields in features]
        return _in_use(asdict(self) | {"features": features}, (*_FORMAT_2_FIELDS, "group_probabilities"))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        try:
            parts: dict[str, Any] = {
                "target": Target(**saved["target"]),
                "features": [
                    ENCODINGS[fields.pop("encoding")](**fields) for fields in map(dict, saved["features"])
                ],
                "attributes": {name: Attribute(**fields) for name, fields in saved["attributes"].items()},
                "derived": {name: Derived(**fields) for name, fields in saved["derived"].items()},
            }
            return cls(**saved | parts)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DerandError(
                f"The saved feature encoding is damaged ({error!r}). Restore the model."
            ) from error


def _in_use(fields: dict[str, Any], optional: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or name not in optional}


def with_missing(frame: pd.DataFrame, columns: Iterable[str], words: list[str]) -> pd.DataFrame:
    """The frame with `words` made missing in these columns."""
    if not words:
        return frame
    frame = frame.copy(deep=False)
    for name in columns:
        frame[name] = without_words(frame[name], words)
    return frame


def warn_of_unseen(unseen: Mapping[tuple[str, str], int]) -> None:
    for reason in (_UNKNOWN, _FAR):
        if counts := [f"{count:,} in {name!r}" for (why, name), count in unseen.items() if why == reason]:
            warnings.warn(f"{reason}: {', '.join(counts)}.", DerandWarning, stacklevel=3)


def one_hot_runs(schema: Schema) -> list[list[int]]:
    """The `[start, width]` of each."""
    placed = schema.placed_features()
    runs = [[places.start, len(places)] for feature, places in placed if isinstance(feature, OneHot)]
    if groups := schema.group_features:
        runs.append([groups[0], len(groups)])
    return runs
