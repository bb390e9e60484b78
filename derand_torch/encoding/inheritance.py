"""Encodes a table so that an earlier model's features can be told exactly from the new ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from derand_torch.encoding.features import Category, Feature, OneHot, Ranks, Scalar
from derand_torch.tables.text import fold, fold_name

_Feature = TypeVar("_Feature", bound=Feature)


def counterpart(feature: Feature, others: Sequence[Feature]) -> Feature | None:
    """The one of the `others` that encodes the same column in the same way."""
    kind = OneHot if isinstance(feature, OneHot) else type(feature)
    alike = (other for other in others if isinstance(other, kind))
    return next((other for other in alike if fold_name(other.column) == fold_name(feature.column)), None)


def widened(feature: _Feature, earlier: Sequence[Feature]) -> _Feature:
    """With the scale, the edges or the further levels of its counterpart, if it has one."""
    changes: dict[str, Any]
    match feature, counterpart(feature, earlier):
        case _, None:
            return feature
        case Scalar() as new, Scalar() as old:
            flagged = new.flagged or old.flagged
            changes = {"mean": old.mean, "scale": old.scale, "single": old.single, "flagged": flagged}
        case Ranks() as new, Ranks() as old:
            changes = {"edges": sorted({*new.edges, *old.edges})}
        case Category() as new, OneHot() as old:
            known = set(map(fold, new.levels))
            vanished = {fold(level): level for level in old.levels if level and fold(level) not in known}
            flagged = new.flagged or len(old.names) > len(old.levels)
            changes = {"levels": [*new.levels, *vanished.values()], "flagged": flagged}
        case OneHot() as new, OneHot() as old:
            changes = {"levels": list(dict.fromkeys([*new.levels, *old.levels]))}
        case _, old:
            changes = vars(replace(old))
    return replace(feature, **changes)


def completed(features: Sequence[Feature], earlier: Sequence[Feature]) -> list[Feature]:
    """The `features`, which are widened already, and then each earlier one that has no counterpart."""
    names = {fold_name(feature.column): feature.column for feature in features}
    others = [old for old in earlier if counterpart(old, features) is None]
    return [*features, *(replace(old, column=names[fold_name(old.column)]) for old in others)]
