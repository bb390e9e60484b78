"""The columns that constraints speak of: groups, their intersections, and any other slice."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError
from derand_torch.tables.numerals import plainly
from derand_torch.tables.text import fold
from derand_torch.tables.values import TRUTH_WORDS, regrouped, to_levels

MAX_GROUPS = 256
MAX_COMBINATIONS = 10_000  # before small groups are merged
MISSING_LEVEL = "missing"
OTHER_LEVEL = "other"


@dataclass
class Attribute:
    columns: list[str]
    levels: list[str]
    codes: dict[str, int]  # folded name to level; merged groups share one

    def encode(self, columns: list[pd.Series]) -> np.ndarray:
        """Each row's level, or -1 for a value that training did not see."""
        rows, names = combinations(columns)
        by_meaning = regrouped(self.codes, _meaning)
        codes = [self.codes.get(name, by_meaning.get(_meaning(name), -1)) for name in map(fold, names)]
        return np.array(codes, np.int64)[rows]


def _meaning(name: str) -> tuple:
    """The same for `01`, `1`, `true` and `yes`."""
    return tuple(TRUTH_WORDS.get(part, part) for part in map(plainly, name.split(" & ")))


def combinations(columns: list[pd.Series]) -> tuple[np.ndarray, list[str]]:
    """Each row's combination of levels, and the names of those that occur, in sorted order."""
    rows = np.zeros(len(columns[0]), np.int64)
    parts: list[list[str]] = [[]]
    for column in columns:
        levels = to_levels(column)
        names = [*levels.categories, MISSING_LEVEL]
        rows, found = pd.factorize(rows * len(names) + levels.codes.astype(np.int64) % len(names), sort=True)
        parts = [[*parts[pair // len(names)], names[pair % len(names)]] for pair in found]
    return rows, [" & ".join(part) for part in parts]


def fit_attribute(columns: list[pd.Series], min_size: int = 0) -> tuple[Attribute, list[str]]:
    """The attribute, with its levels under `min_size` rows merged, and notes on what was done."""
    sources = [str(column.name) for column in columns]
    rows, names = combinations(columns)
    sizes = pd.Series(np.bincount(rows), map(fold, names)).groupby(level=0, sort=False).sum()
    spelled = {fold(name): name for name in names}
    small = [key for key in sizes.index[sizes < min_size] if key != OTHER_LEVEL]
    notes = []
    if len(small) == 1 and OTHER_LEVEL not in spelled:  # there is nothing to merge it with
        notes.append(f"Group {spelled[small[0]]!r} has only {sizes[small[0]]} rows, so its rates are noisy.")
        small = []
    merged = set(small)
    kept = {key: name for key, name in spelled.items() if key not in merged}
    if small:
        other = kept.setdefault(OTHER_LEVEL, OTHER_LEVEL)
        listed = ", ".join(f"{spelled[key]!r} ({sizes[key]})" for key in small[:8]) + ", ..." * (
            len(small) > 8
        )
        notes.append(
            f"Groups under dataset.min_group_size={min_size} rows are merged into {other!r}: {listed}."
        )
    if len(kept) > MAX_GROUPS or len(names) > MAX_COMBINATIONS:
        raise DerandError(
            f"{' & '.join(map(repr, sources))} forms {len(names):,} groups and the limit is {MAX_GROUPS}. "
            "Use columns with fewer values, or raise dataset.min_group_size."
        )
    codes = {key: code for code, key in enumerate(kept)}
    if small:
        codes |= dict.fromkeys(small, codes[OTHER_LEVEL])
    return Attribute(sources, list(kept.values()), codes), notes
