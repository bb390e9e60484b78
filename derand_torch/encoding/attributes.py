"""The one coder of the columns that constraints speak of: groups, their intersections, and other slices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.levels import MAX_GROUPS, MISSING_LEVEL, blank_groups
from derand_torch.tables.numerals import plainly
from derand_torch.tables.text import fold
from derand_torch.tables.values import TRUTH_WORDS, regrouped, to_levels

MAX_COMBINATIONS = 10_000  # before small groups are merged
OTHER_LEVEL = "other"

# Says which cells are the same level. `to_levels` is for files, where `Male` and `male` are one, and
# `exact_levels` for values from Python, which differ where pandas says so.
LevelsOf = Callable[[pd.Series], pd.Categorical]


def spelled(value: Any) -> str:
    """One name for a number or a date, whichever type it came in. Text stays as it is.

    >>> spelled(1.0), spelled(True), spelled("01"), spelled(10**17 + 1)
    ('1', '1', '01', '100000000000000001')
    """
    if isinstance(value, date | np.datetime64):
        return str(pd.Timestamp(value)).removesuffix(" 00:00:00")
    number: Any = value
    is_whole = isinstance(value, Number | np.bool_) and abs(number) < np.inf and number == int(number)
    return str(int(number)) if is_whole else str(value).strip()


def exact_levels(column: pd.Series) -> pd.Categorical:
    rows, values = pd.factorize(column)
    names = pd.Categorical([*(spelled(value) or None for value in values.to_numpy()), None])
    return names.take(rows)


@dataclass
class Attribute:
    columns: list[str]
    levels: list[str]
    codes: dict[str, int]  # folded name to level; merged groups share one

    @staticmethod
    def of(columns: Sequence[str], levels: Sequence[str]) -> "Attribute":
        return Attribute(list(columns), list(levels), {fold(name): code for code, name in enumerate(levels)})

    @property
    def merged_level(self) -> int | None:
        """The one that holds the groups that were too small to stand alone."""
        return self.codes[OTHER_LEVEL] if len(self.codes) > len(self.levels) else None

    def encode(self, columns: list[pd.Series]) -> np.ndarray:
        """Each row's level, or -1 for a value that has none."""
        return self._find(columns, keeping_apart=False)

    def encode_known(self, columns: list[pd.Series]) -> np.ndarray:
        """For a model that decides by group."""
        codes = self.encode(columns)
        if (codes < 0).any():
            row = int((codes < 0).argmax())
            name = name_in_row(columns, row)
            raise DerandError(
                f"Group {name!r} was not seen in training, and the model needs groups. It is in row "
                f"{columns[0].index[row]} (counted from 0). {nearest(name, self.levels)}"
            )
        return codes

    def including(self, columns: list[pd.Series], levels_of: LevelsOf) -> "Attribute":
        """With a further level for each value of these rows that has none yet."""
        if self.levels:
            is_new = self._find(columns, keeping_apart=True) < 0
            columns = [column[is_new] for column in columns]
        grown = Attribute.of(self.columns, [*self.levels, *combinations(columns, levels_of)[1]])
        return Attribute(self.columns, grown.levels, grown.codes | self.codes)

    def _find(self, columns: list[pd.Series], keeping_apart: bool) -> np.ndarray:
        """A value is looked for as it is, then in any letter case, and then by its meaning.

        With `keeping_apart`, two values such as `3.1` and `3.10` do not find one level by their meaning.
        """
        rows, names = combinations(columns, exact_levels)
        exact = {name: code for code, name in enumerate(self.levels)}
        if exact.keys() >= set(names):
            return np.array([exact[name] for name in names], np.int64)[rows]

        examples = np.empty(len(names), np.int64)
        examples[rows] = np.arange(len(rows))
        places, as_in_files = combinations([column.iloc[examples] for column in columns], to_levels)
        keys = [fold(as_in_files[place]) for place in places]
        spellings = Counter(map(_meaning, set(keys)))
        by_meaning = regrouped(self.codes, _meaning)

        def code(name: str, key: str) -> int:
            is_in_doubt = keeping_apart and spellings[_meaning(key)] > 1
            return exact.get(
                name, self.codes.get(key, -1 if is_in_doubt else by_meaning.get(_meaning(key), -1))
            )

        return np.array(list(map(code, names, keys)), np.int64)[rows]


def _meaning(name: str) -> tuple:
    """The same for `01`, `1`, `true` and `yes`."""
    return tuple(TRUTH_WORDS.get(part, part) for part in map(plainly, name.split(" & ")))


def combinations(columns: list[pd.Series], levels_of: LevelsOf) -> tuple[np.ndarray, list[str]]:
    """Each row's combination of levels, and the names of those that occur, in sorted order."""
    rows = np.zeros(len(columns[0]), np.int64)
    parts: list[list[str]] = [[]]
    for column in columns:
        levels = levels_of(column)
        names = list(dict.fromkeys([*levels.categories, MISSING_LEVEL]))
        codes = np.where(levels.codes < 0, names.index(MISSING_LEVEL), levels.codes.astype(np.int64))
        rows, found = pd.factorize(rows * len(names) + codes, sort=True)
        parts = [[*parts[pair // len(names)], names[pair % len(names)]] for pair in found]
    joined = [" & ".join(part) for part in parts]
    if len(set(joined)) < len(joined):
        ((twice, _),) = Counter(joined).most_common(1)
        raise DerandError(f"Two groups would both be named {twice!r}. Replace the & in their values.")
    return rows, joined


def name_in_row(columns: list[pd.Series], row: int) -> str:
    return combinations([column.iloc[[row]] for column in columns], exact_levels)[1][0]


def fit_attribute(
    columns: list[pd.Series], min_size: int = 0, levels_of: LevelsOf = to_levels, blank_is_group: bool = True
) -> tuple[Attribute, list[str]]:
    """A file's attribute, with its levels under `min_size` rows merged, and notes on what was done."""
    sources = [str(column.name) for column in columns]
    rows, names = combinations(columns, levels_of)
    sizes = pd.Series(np.bincount(rows), map(fold, names)).groupby(level=0, sort=False).sum()
    shown = {fold(name): name for name in names}
    small = [key for key in sizes.index[sizes < min_size] if key != OTHER_LEVEL]
    if not blank_is_group:  # merged, they would be part of a group after all
        small = [key for key in small if not blank_groups([key])]

    notes = []
    if len(small) == 1 and OTHER_LEVEL not in shown:  # there is nothing to merge it with
        notes.append(
            f"Group {shown[small[0]]!r} has only {sizes[small[0]]} rows, so its rates are noisy. "
            f"task.min_group={min_size} leaves it out of constraints and verdicts."
        )
        small = []
    merged = set(small)
    kept = {key: name for key, name in shown.items() if key not in merged}
    if small:
        other = kept.setdefault(OTHER_LEVEL, OTHER_LEVEL)
        listed = [f"{shown[key]!r} ({sizes[key]})" for key in small[:8]] + ["..."] * (len(small) > 8)
        notes.append(
            f"Groups under dataset.min_group_size={min_size} rows are merged into {other!r}: "
            f"{', '.join(listed)}."
        )
    if len(kept) > MAX_GROUPS or len(names) > MAX_COMBINATIONS:
        raise DerandError(
            f"{' & '.join(map(repr, sources))} forms {len(names):,} groups and the limit is {MAX_GROUPS}. "
            "Use columns with fewer values, or raise dataset.min_group_size."
        )

    attribute = Attribute.of(sources, list(kept.values()))
    for key in small:
        attribute.codes[key] = attribute.codes[OTHER_LEVEL]
    return attribute, notes
