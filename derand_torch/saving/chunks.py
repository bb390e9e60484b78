"""A file's rows as a model's inputs, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import warn_of_unseen
from derand_torch.saving.model import Model
from derand_torch.tables.options import DETECT, ReadOptions
from derand_torch.tables.reader import read_chunks
from derand_torch.tables.text import find_columns
from derand_torch.tables.values import numbers_in

_NUMBERS = 2**23  # encoded at once: one-hot columns make a chunk many times wider than its file


def encoded_chunks(
    model: Model,
    path: str | Path,
    options: ReadOptions = DETECT,
    labelled: bool = False,
    kept: Sequence[str] = (),
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each chunk's `x` and `key`. Unseen values are counted over the whole file, for one warning.

    A model without a schema takes every column but those that are `kept`.
    """
    schema = model.schema
    if schema is None:
        for frame in read_chunks(path, options):
            inputs = frame.drop(columns=find_columns(kept, frame.columns))
            yield model.encode(pd.DataFrame({name: numbers_in(inputs[name]) for name in inputs}, frame.index))
        return
    unseen: Counter[tuple[str, str]] = Counter()
    for chunk in schema.read(path, options, labelled):
        for frame in _pieces(model, chunk):
            x, unknown = schema.feature_matrix(frame)
            unseen.update(unknown)
            yield torch.from_numpy(x), schema.keys(frame)
    warn_of_unseen(unseen)


def typed_chunks(
    model: Model, path: str | Path, options: ReadOptions, names: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """The columns `names` as they were typed, in the chunks of `encoded_chunks`.

    They are read on their own, so that keeping a column can never change a decision.
    """
    schema = model.schema
    expected = schema.inputs if schema else ()
    headerless = schema.headerless if schema else ()
    for chunk in read_chunks(path, options, expected=expected, headerless=headerless, as_typed=True):
        yield from _pieces(model, chunk[find_columns(names, chunk.columns)])


def _pieces(model: Model, chunk: pd.DataFrame) -> Iterator[pd.DataFrame]:
    rows = max(1, _NUMBERS // len(model.schema.feature_names)) if model.schema else len(chunk)
    return (chunk.iloc[start : start + rows] for start in range(0, len(chunk), rows))
