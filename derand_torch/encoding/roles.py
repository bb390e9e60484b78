"""Giving every column of a table its role, and fitting the schema."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from derand_torch.encoding.attributes import Attribute, fit_attribute
from derand_torch.encoding.column_types import ID_LIKE, infer_feature, misreading, suspicion
from derand_torch.encoding.derived import Derived, banded, label_column
from derand_torch.encoding.features import Buckets, Feature, Scalar
from derand_torch.encoding.frames import MAX_FEATURES
from derand_torch.encoding.schema import GROUP
from derand_torch.encoding.source import Source
from derand_torch.errors import DerandError
from derand_torch.rates.levels import MISSING_LEVEL
from derand_torch.tables.text import find_columns, fold_name
from derand_torch.tables.values import to_levels


@dataclass
class Roles:
    """What each column is for. Names are the table's own, or those of derived columns."""

    target: str
    groups: list[str]
    group_probabilities: list[str]
    slices: dict[str, str]  # the name in a constraint to the column it means
    key: str | None
    split: str | None
    weight: str | None
    score: str | None
    types: dict[str, str]
    derived: dict[str, Derived]
    taken: dict[str, str]  # raw column to role, for all that are not features
    label_columns: list[str]  # the raw columns behind the target, attributes, key, split and weight


def assign_roles(
    source: Source, header: Sequence[str], columns: Sequence[str], references: Sequence[str], key: str | None
) -> Roles:
    shadowed = set(map(fold_name, source.derived))
    known = [*source.derived, *(name for name in header if fold_name(name) not in shadowed)]

    def raw(name: str) -> str:
        return find_columns([source.derived[name].column], header)[0] if name in source.derived else name

    has_groups = source.groups or source.group_probabilities
    if GROUP in columns and not has_groups and GROUP not in map(fold_name, known):
        raise DerandError("The constraints compare groups, but none are named. Set dataset.groups=[column].")
    sliced = [name for name in columns if name not in references and not (name == GROUP and has_groups)]
    slices = dict(zip(sliced, find_columns(sliced, known), strict=True))
    named = {
        "target": [source.target],
        "group": source.groups,
        "probability": source.group_probabilities,
        "reference": references,
        "key": [key] if key else [],
        "split": [source.split] if source.split else [],
        "weight": [source.weight] if source.weight else [],
        "score": [source.score] if source.score else [],
        "dropped": source.drop,
    }
    found = {role: list(dict.fromkeys(find_columns(names, known))) for role, names in named.items()}
    taken: dict[str, str] = {}
    for role, names in found.items():
        for name in names:
            if name in source.derived and source.derived[name].rule == "mentions":
                continue  # a text says far more than the group, so it stays a feature
            if taken.setdefault(raw(name), role) == "target" != role:
                raise DerandError(
                    f"Column {name!r} is the target, so it cannot also be used as {role}. Choose another."
                )
    used = [name for role, names in found.items() if role not in ("score", "dropped") for name in names]
    used += slices.values()
    derived = {name: source.derived[name] for name in used if name in source.derived}
    if unused := [name for name in banded(source.derived) if name not in derived]:
        raw(unused[0])  # a column that is not there has a better message
        raise DerandError(
            f"dataset.bands cuts {unused[0]!r}, which is not the target, a group or a column that a "
            "constraint names. List it in dataset.groups, or leave it out: features need no bands."
        )
    label_columns = list(dict.fromkeys(map(raw, used)))
    single = {role: next(iter(found[role]), None) for role in ("key", "split", "weight", "score")}
    earlier = {fold_name(name): type for name, type in source.earlier_types.items()}
    types = {name: earlier[fold_name(name)] for name in header if fold_name(name) in earlier}
    types |= zip(find_columns(source.types, known), source.types.values(), strict=True)
    return Roles(
        found["target"][0],
        found["group"],
        found["probability"],
        slices,
        **single,
        types=types,
        derived=derived,
        taken=taken,
        label_columns=label_columns,
    )


def fit_attributes(
    roles: Roles,
    labels: pd.DataFrame,
    derived: dict[str, Derived],
    min_group_size: int | None,
    blank_is_group: bool,
) -> tuple[dict[str, Attribute], list[str]]:
    attributes: dict[str, Attribute] = {}
    notes: list[str] = []

    def levels_of(column: pd.Series) -> pd.Categorical:
        """Bands keep their order."""
        return pd.Categorical(column) if column.name in banded(derived) else to_levels(column)

    if roles.groups:
        min_size = min(50, len(labels) // 20) if min_group_size is None else min_group_size
        columns = [label_column(labels, name, derived) for name in roles.groups]
        group, notes = fit_attribute(columns, min_size, levels_of, blank_is_group)
        if len(group.levels) < 2:
            fix = "Lower dataset.min_group_size." if len(group.codes) > 1 else "Change dataset.groups."
            named = " & ".join(map(repr, roles.groups))
            raise DerandError(
                f"{named} leaves the single group {group.levels[0]!r}, with none to compare. {fix}"
            )
        if blank_is_group and any(MISSING_LEVEL in name.split(" & ") for name in group.codes):
            notes.append(
                f"Rows whose group is empty, ? or NA count under the level {MISSING_LEVEL!r}. "
                "If NA is a group's name, spell it out in the file."
            )
        attributes[GROUP] = group
    for name, column in roles.slices.items():
        attributes[name], _ = fit_attribute([label_column(labels, column, derived)], levels_of=levels_of)
    return attributes, notes


def fit_features(
    source: Source, roles: Roles, sample: pd.DataFrame, in_train: np.ndarray, y: np.ndarray
) -> tuple[list[Feature], dict[str, str], list[str]]:
    """The features fitted on the training rows, the reason for each column left out, and warnings."""
    features: list[Feature] = [Scalar.fit(sample[roles.score][in_train])] if roles.score else []
    if source.features is not None:
        for name, fit in zip(
            find_columns(source.features, sample.columns), source.features.values(), strict=True
        ):
            if name not in roles.taken:
                fitted = fit(sample[name][in_train])
                stays = source.buckets or not isinstance(fitted, Buckets)
                features.append(fitted if stays else Scalar.fit(sample[name][in_train]))
        return features, {}, []
    left_out = {}
    notes = []
    width = 0
    # In order of name, so that moving a column changes nothing.
    for name in sorted((name for name in sample.columns if name not in roles.taken), key=fold_name):
        column = sample[name]
        original = re.sub(r"\.\d+$", "", name)
        if original != name and original in sample and column.equals(sample[original]):
            left_out[name] = f"a copy of {original!r}"
            continue
        feature = infer_feature(column, in_train, roles.types.get(name))
        if isinstance(feature, str):
            left_out[name] = feature
            advice = " To use it, give its type in dataset.types." if feature == ID_LIKE else ""
            notes.append(f"Column {name!r} is left out: it is {feature}.{advice}")
            continue
        if (width := width + len(feature.names)) > MAX_FEATURES:
            raise DerandError(
                f"The table encodes to over {MAX_FEATURES:,} features. List columns in dataset.drop."
            )
        features.append(feature)
        is_stated = roles.types.get(name) == "category"
        doubts = (None if is_stated else misreading(feature, column), suspicion(feature, column[in_train], y))
        notes += filter(None, doubts)
    return features, left_out, notes
