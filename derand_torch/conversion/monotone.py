"""Reads an estimator's own monotone constraints, and traces them back to the table's columns."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from derand_torch.conversion.boosters import library_of
from derand_torch.conversion.preprocessing import Reading

_FAR = 1e30  # on both sides of any value


@dataclass(frozen=True)
class Inherited:
    """Constraints by the name of the column.

    Attributes:
        directions: 1 where the probability of the positive label may only rise with the column, or -1.
        indirect: Columns whose constraint is on something else, such as a category's code or a flag.
    """

    directions: dict[str, int] = field(default_factory=dict)
    indirect: frozenset[str] = frozenset()


def directions_in(model: Any) -> dict[int, int]:
    """Of a fitted classifier, by the place of each constrained input. They are for its second class."""
    libraries = library_of(model)
    if "lightgbm" in libraries:
        given = model.booster_.dump_model(num_iteration=1)["monotone_constraints"]
    elif "xgboost" in libraries:
        found = re.search(r'"monotone_constraints":\s*"([^"]*)"', model.get_booster().save_config())
        given = re.findall(r"-?\d+", found[1]) if found else []
    elif "catboost" in libraries:
        given = model.get_all_params().get("monotone_constraints", {})
        return {int(place): direction for place, direction in given.items() if direction}
    elif isinstance(given := getattr(model, "monotonic_cst", None), dict):
        given = [given.get(name, 0) for name in model.feature_names_in_]
    return {place: int(each) for place, each in enumerate(() if given is None else given) if int(each)}


def inherited(model: Any, readings: list[Reading], names: list[str], sign: int) -> Inherited:
    """`readings` are the booster's inputs. `sign` is -1 if its first class is the positive one."""
    directions: dict[str, int] = {}
    indirect = set()
    for place, direction in directions_in(model).items():
        reading = readings[place]
        name = names[reading.column]
        if not _rises(reading) or directions.setdefault(name, sign * direction) != sign * direction:
            indirect.add(name)
    return Inherited(
        {name: each for name, each in directions.items() if name not in indirect}, frozenset(indirect)
    )


def _rises(reading: Reading) -> bool:
    if reading.levels is not None:
        return False
    low, high = reading(np.array([-_FAR, _FAR]))
    return bool(low < high)
