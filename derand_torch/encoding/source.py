"""A table together with the roles of its columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from derand_torch.encoding.derived import Derived
from derand_torch.encoding.features import Feature
from derand_torch.errors import DerandError
from derand_torch.tables.options import DETECT, ReadOptions
from derand_torch.tables.reader import read_chunks

Fit = Callable[[pd.Series], Feature]


@dataclass
class Source:
    name: str
    chunks: Callable[[], Iterable[pd.DataFrame]]  # each call starts again; indexed by the file's data row
    target: str
    positive: object = None
    groups: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    protected: str | None = None
    kind: str | None = None
    split: str | None = None  # a column that says train, val or test
    weight: str | None = None
    score: str | None = None  # a column that is a numeric feature, whatever it looks like
    buckets: bool = True  # False leaves the numbers that `features` would cut into buckets as they are
    features: dict[str, Fit] | None = None  # the only features and their encodings; None infers both
    derived: dict[str, Derived] = field(default_factory=dict)
    headerless: Sequence[str] = ()
    types: dict[str, str] = field(default_factory=dict)  # the user's word on columns, in place of the guess
    earlier_types: dict[str, str] = field(default_factory=dict)  # a previous model's, where `types` is silent
    missing: list[str] = field(default_factory=list)  # further words that mean missing
    skip_unlabelled: bool = False
    group_probabilities: list[str] = field(default_factory=list)  # columns, in place of `groups`


def table_source(
    path: str | Path,
    target: str,
    positive: object = None,
    groups: Sequence[str] = (),
    drop: Sequence[str] = (),
    options: ReadOptions = DETECT,
) -> Source:
    for name, value in (("path", path), ("target", target)):
        if value is None or value == "":
            raise DerandError(f"A table needs a {name}. Set dataset.{name}=...")
    target = str(target)
    groups = as_names(groups)
    drop = as_names(drop)
    chunks = partial(read_chunks, path, options, expected=[target, *groups, *drop])
    return Source(Path(path).name.split(".")[0] or "table", chunks, target, positive, groups, drop)


def as_names(names: str | float | Iterable[object] | None) -> list[str]:
    """Names or words as a list, also when one is given bare."""
    if names is None:
        return []
    return [str(names)] if isinstance(names, str | float | int) else [str(name) for name in names]
