"""What a writer of a format hands back, and the contract that it states."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from derand_torch.export.raw_columns import UNSEEN, Categories, Numbers
from derand_torch.export.raw_model import RawModel

MARK = "derand_torch export"  # near the start of each file, so that no other file is ever replaced


class Answers(NamedTuple):
    """A runtime's answers. It gives either the margins or the scores."""

    accepted: np.ndarray
    margins: np.ndarray | None = None
    scores: np.ndarray | None = None


Runner = Callable[[pd.DataFrame], Answers]


@dataclass(frozen=True)
class Artifact:
    """A file that is not written yet.

    Attributes:
        runtime: Where it is checked, in words.
        package: What that needs.
        start: Loads it into the runtime. That then takes frames of floats, dates and categories.
        zero: Numbers up to this size are zero to the runtime.
    """

    content: bytes
    contract: str
    runtime: str
    package: str
    start: Callable[[], Runner]
    zero: float = 0.0


def contract(raw: RawModel, takes: str, places: Iterable[int], types: Mapping[str, str], gives: str) -> str:
    """`types` says how a number, boolean, date and category are passed."""
    columns = {place: raw.columns[place] for place in places}
    lines = [
        f"  {column.name!r}: {types[column.type]}. {_rules(raw, place)}" for place, column in columns.items()
    ]
    if any(isinstance(column, Numbers) and not column.takes_infinity for column in columns.values()):
        lines.append("An infinite number, which the model itself refuses, is read as a very large one.")
    if any(isinstance(column, Categories) for column in columns.values()):
        lines.append("Spell each level as training did. The model knows more spellings than an export.")
    return "\n".join([takes, *lines, gives])


def _rules(raw: RawModel, place: int) -> str:
    column = raw.columns[place]
    if place not in raw.used:
        return "It has no effect."
    if not isinstance(column, Categories):
        return column.rules()
    levels = f"It has {len(column.levels):,} levels"
    if column.is_closed:
        return f"{levels}. An unseen value, which the model itself refuses, is read as missing."
    if raw.tells_apart(place, column.missing, UNSEEN):
        return f"{levels}. Missing is a value of its own, and all unseen values are another."
    return f"{levels}. An unseen value is read as missing."
