"""`dataset.bands`: groups or classes that are made by cutting a column of numbers."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pandas as pd

from derand_torch.encoding.derived import Derived, banded
from derand_torch.encoding.source import Source
from derand_torch.errors import DerandError
from derand_torch.rates.expressions import spell
from derand_torch.tables.text import column_of, fold_name
from derand_torch.tables.values import numbers_in


def with_bands(source: Source, bands: Any) -> Source:
    """`bands` gives a column the values at which each further band starts."""
    if not isinstance(bands, dict):
        raise DerandError(
            f"dataset.bands cuts columns at values, as in {{age:[40]}}. It cannot be {bands!r}."
        )
    derived = dict(source.derived)
    for name, values in bands.items():
        name = next((own for own in derived if fold_name(own) == fold_name(name)), str(name))
        edges = _edges(name, values)
        column = derived[name].column if name in derived else name
        derived[name] = Derived(column, "bands", edges, band_names(edges))
    return replace(source, derived=derived)


def require_rows_in_bands(frame: pd.DataFrame, derived: dict[str, Derived]) -> None:
    """An empty band is a sign of another unit."""
    for name, rule in banded(derived).items():
        sizes = rule.apply(frame).value_counts(sort=False)
        if not sizes.all():
            values = pd.Series(numbers_in(column_of(frame, rule.column)))
            raise DerandError(
                f"No row is in the band {sizes.idxmin()!r} of {name!r}, which runs from {values.min():g} to "
                f"{values.max():g}. Change dataset.bands."
            )


def band_names(edges: list[float]) -> list[str]:
    """
    >>> band_names([25.0, 40.5])
    ['under 25', '25 to under 40.5', '40.5 or more']
    """
    ends = list(map(spell, edges))
    middle = [f"{low} to under {high}" for low, high in pairwise(ends)]
    return [f"under {ends[0]}", *middle, f"{ends[-1]} or more"]


def _edges(name: str, values: Any) -> list[float]:
    try:
        edges = [float(str(value)) for value in (values if isinstance(values, list) else [values])]
    except ValueError:
        edges = []
    if not edges or not all(map(math.isfinite, edges)):
        raise DerandError(f"dataset.bands cuts {name!r} at numbers, such as [25,40], and not at {values!r}.")
    return sorted(set(edges))
