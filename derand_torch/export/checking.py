"""Compares an export with its model in a real runtime, on rows that are made to find a difference."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import torch

from derand_torch.distillation.one_cut import OneCut
from derand_torch.encoding.schema import Schema, with_missing
from derand_torch.errors import DerandError
from derand_torch.export.artifact import Artifact, Runner
from derand_torch.export.raw_columns import (
    DAY,
    LARGEST,
    NEVER_SEEN,
    UNSEEN,
    Categories,
    Column,
    Numbers,
    as_dates,
)
from derand_torch.export.raw_model import Among, RawModel, Split, Tree
from derand_torch.saving.model import Model
from derand_torch.tables.text import find_columns

_RANDOM_ROWS = 2000
_ORDINARY_VALUES = 200  # of a number
_NUMBERS = 2**24  # encoded at once
_SCORE_TOLERANCE = 1e-8  # the model rounds its score to that
_CALENDAR = (-719_162, 2_932_896)  # the years 1 to 9999, in days since 1970


def check(model: Model, raw: RawModel, artifact: Artifact, frames: Iterable[pd.DataFrame] = ()) -> int:
    """Returns how many rows were tried: the probes, and the user's `frames`."""
    assert model.schema is not None
    schema = replace(model.schema, key=None)  # a distilled model hashes nothing
    model = Model(model.module, schema)
    run = artifact.start()
    probes = probe_rows(raw, artifact.zero)
    size = max(1, _NUMBERS // len(schema.feature_names))
    checked = 0
    for frame in chain([probes], frames):
        for start in range(0, len(frame), size):
            part = frame.iloc[start : start + size]
            if frame is probes:
                _compare(model, run, part, part, "made-up rows", "Serve the saved model itself.")
            else:
                advice = "An export knows few other spellings of a category, so spell each as training did."
                _compare(model, run, part, _typed(raw, schema, part), "your rows", advice)
        checked += len(frame)
    return checked


def probe_rows(raw: RawModel, zero: float = 0.0) -> pd.DataFrame:
    """Rows that reach each split and sit on both sides of it, and random mixtures of all kinds of cell."""
    random = np.random.default_rng(0)
    pools = [_pool(raw, place, random, zero) for place in range(len(raw.columns))]
    keys = [key for _, key in pools]
    fixed = [choice for tree in raw.trees for choice in _choices(tree, keys, {})]
    spellings = [len(keys[place]) for place, each in enumerate(raw.columns) if isinstance(each, Categories)]
    mixtures = max([_RANDOM_ROWS, *spellings])
    picks = [np.resize(random.permutation(len(key)), mixtures + len(fixed)) for key in keys]
    for own in picks:
        random.shuffle(own[:mixtures])
    for row, choice in enumerate(fixed, mixtures):
        for place, pick in choice.items():
            picks[place][row] = pick
    parts = zip(raw.columns, pools, picks, strict=True)
    return pd.DataFrame({column.name: cells[own] for column, (cells, _), own in parts})


def _choices(node: Tree, keys: list[np.ndarray], reaching: dict[int, np.ndarray]) -> Iterator[dict[int, int]]:
    """Places in the pools, by column. `reaching` has those with which a row gets to this node."""
    if not isinstance(node, Split):
        return
    key = keys[node.column]
    own = reaching.get(node.column, np.arange(len(key)))
    goes_left = node.test.goes_left(key[own])
    if isinstance(node.test, Among):
        tried = [*own[goes_left][:1], *own[~goes_left][:1]]
    else:
        above = np.searchsorted(key[own], node.test.edges, side="right")
        tried = own[np.unique(np.concatenate([above - 1, above, [len(own) - 1]]).clip(0, len(own) - 1))]
    path = {place: int(some[len(some) // 2]) for place, some in reaching.items()}
    yield from (path | {node.column: pick} for pick in tried)
    for child, side in ((node.left, own[goes_left]), (node.right, own[~goes_left])):
        if len(side):
            yield from _choices(child, keys, reaching | {node.column: side})


def _pool(
    raw: RawModel, place: int, random: np.random.Generator, zero: float
) -> tuple[np.ndarray, np.ndarray]:
    """The cells to try in a column, and what the tests see of each. Numbers rise, and end with NaN."""
    column = raw.columns[place]
    if isinstance(column, Categories):
        codes = {cell: code for cell, code in column.spellings if isinstance(cell, str) and "\0" not in cell}
        if not column.is_closed:
            codes[NEVER_SEEN] = UNSEEN
        return np.array([*codes, np.nan], object), np.array([*codes.values(), column.missing])

    edges = np.array([edge for test in raw.tests.get(place, ()) for edge in test.edges])
    ordinary = random.uniform(*column.span, _ORDINARY_VALUES)
    if column.type == "date":
        days = np.concatenate([edges, ordinary, column.placeholders, _CALENDAR]).clip(*_CALENDAR)
        values = np.unique(np.round(days * DAY)[:, None] + [-1, 0, 1]) / DAY
        values = np.append(values[values >= _CALENDAR[0]], np.nan)
        return as_dates(values), values
    largest = np.inf if column.takes_infinity else LARGEST
    with np.errstate(over="ignore"):
        above = np.nextafter(edges, np.inf)
    values = np.concatenate([edges, above, ordinary, column.placeholders, [0, 1, -largest, largest]])
    values = np.append(np.unique(np.where(np.abs(values) <= zero, 0, values)), np.nan)
    return values, values


def _typed(raw: RawModel, schema: Schema, frame: pd.DataFrame) -> pd.DataFrame:
    """The user's rows in the types of the contract."""
    names = find_columns([column.name for column in raw.columns], frame.columns)

    def typed(column: Column, name: str) -> pd.Series | np.ndarray:
        if not isinstance(column, Numbers):
            return frame[name].array
        values = column.values(with_missing(frame, [name], schema.missing)[name])
        return as_dates(values) if column.type == "date" else values

    return pd.DataFrame({each.name: typed(each, name) for each, name in zip(raw.columns, names, strict=True)})


def _compare(
    model: Model, run: Runner, rows: pd.DataFrame, typed: pd.DataFrame, whose: str, fix: str
) -> None:
    assert model.schema is not None and isinstance(model.module, OneCut)
    x = torch.from_numpy(model.schema.feature_matrix(rows)[0])
    answers = run(typed)
    own = model.table(x, None, explain=False, score=answers.scores is not None)
    differs = answers.accepted != (own["prediction"] == model.schema.classes[1]).to_numpy()
    if answers.margins is not None:
        differs |= answers.margins != model.module.margins(x).numpy()
    if answers.scores is not None:
        differs |= ~np.isclose(answers.scores, own["score"], rtol=0, atol=_SCORE_TOLERANCE)
    if differs.any():
        first = int(differs.argmax())
        raise DerandError(
            f"The export differs from the model on {differs.sum():,} of {whose}, so it was not written. "
            f"The first is row {rows.index[first]} (counted from 0): {typed.iloc[first].to_dict()}. {fix}"
        )
