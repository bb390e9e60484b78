"""Which rows train, which validate and which test."""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd

from derand_torch.errors import DerandError
from derand_torch.tables.text import cell
from derand_torch.tables.values import look_up

SPLITS = ("train", "val", "test")
SHARES = (4 / 9, 2 / 9, 1 / 3)

Parts = dict[str, np.ndarray]  # the positions of each split's rows, ascending; an empty `val` is left out


def split_at_random(rows: int, keys: np.ndarray | None, shares: Sequence[float], seed: int) -> Parts:
    """The keys are shuffled and dealt out whole. Without keys, each row is its own."""
    numeric = len(shares) == 3 and all(isinstance(share, Real) for share in shares)
    if not (numeric and min(shares[::2]) > 0 and shares[1] >= 0 and np.isclose(sum(shares), 1)):
        raise DerandError(
            f"dataset.split={list(shares)} must be the shares of train, validation and test, which sum to 1. "
            "Only the second may be 0, as in [0.8,0,0.2]."
        )
    owners = np.arange(rows) if keys is None else pd.factorize(keys)[0]
    count = int(owners.max()) + 1
    places = np.random.default_rng(seed % 2**64).permutation(count)[owners]
    sizes = np.bincount(places)
    starts = np.cumsum(sizes) - sizes
    ends = np.round(np.cumsum(shares[:2]) * rows)
    parts = _parts(np.searchsorted(ends, starts[places], "right"))
    if empty := [name for name, share in zip(SPLITS, shares, strict=True) if share and name not in parts]:
        unit = "rows" if count == rows else "values of dataset.key"
        raise DerandError(f"The table has {count} {unit}, which leaves none for {empty[0]}. Add more.")
    return parts


def split_by_column(column: pd.Series) -> Parts:
    assigned = look_up(column, {name: index for index, name in enumerate(SPLITS)})
    if (unknown := assigned < 0).any():
        raise DerandError(f"{cell(column, unknown)}, but a split is train, val or test. Correct it.")
    parts = _parts(assigned)
    for name in ("train", "test"):
        if name not in parts:
            raise DerandError(f"No row of column {column.name!r} says {name}. Mark some rows as {name}.")
    return parts


def without_validation(parts: Parts) -> Parts:
    """The validation rows join the training rows."""
    learning = [part for name, part in parts.items() if name != "test"]
    return {"train": np.sort(np.concatenate(learning)), "test": parts["test"]}


def shared_keys(keys: np.ndarray, parts: Parts) -> int:
    """How many keys have rows in more than one split."""
    each_split = np.concatenate([pd.unique(keys[part]) for part in parts.values()])
    return int((np.unique(each_split, return_counts=True)[1] > 1).sum())


def _parts(assigned: np.ndarray) -> Parts:
    parts = {name: np.flatnonzero(assigned == index) for index, name in enumerate(SPLITS)}
    return {name: part for name, part in parts.items() if len(part)}
