"""A file's rows as a model's inputs, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import warn_of_unseen
from derand_torch.saving.model import Model
from derand_torch.tables.options import DETECT, ReadOptions
from derand_torch.tables.reader import read_chunks
from derand_torch.tables.values import finite, parse_numbers

_NUMBERS = 2**23  # encoded at once: one-hot columns make a chunk many times wider than its file


def encoded_chunks(
    model: Model, path: str | Path, options: ReadOptions = DETECT, labelled: bool = False
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each chunk's `x` and `key`. Unseen values are counted over the whole file, for one warning."""
    schema = model.schema
    if schema is None:
        yield from (model.encode(_as_numbers(frame)) for frame in read_chunks(path, options))
        return
    unseen: Counter[tuple[str, str]] = Counter()
    rows = max(1, _NUMBERS // len(schema.feature_names))
    for chunk in schema.read(path, options, labelled):
        for frame in (chunk.iloc[start : start + rows] for start in range(0, len(chunk), rows)):
            x, unknown = schema.feature_matrix(frame)
            unseen.update(unknown)
            yield torch.from_numpy(x), schema.keys(frame)
    warn_of_unseen(unseen)


def _as_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    columns = {name: finite(frame[name], parse_numbers(frame[name]), "number") for name in frame}
    return pd.DataFrame(columns, frame.index)
