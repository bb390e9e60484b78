"""A file's rows as a model's inputs, a chunk at a time."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from derand_torch.data.cells import column_of
from derand_torch.data.options import DETECT, ReadOptions
from derand_torch.data.reader import read_chunks
from derand_torch.data.values import finite, parse_numbers, to_keys
from derand_torch.errors import DerandWarning
from derand_torch.export.model import Model

_NUMBERS = 2**23  # encoded at once: one-hot columns make a chunk many times wider than its file


def encoded_chunks(
    model: Model, path: str | Path, options: ReadOptions = DETECT
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each chunk's `x` and `key`. Unseen values are counted over the whole file, for one warning."""
    schema = model.schema
    if schema is None:
        yield from (model.encode(_as_numbers(frame)) for frame in read_chunks(path, options))
        return
    unseen: Counter[str] = Counter()
    rows = max(1, _NUMBERS // len(schema.feature_names))
    for chunk in schema.read(path, options):
        for frame in (chunk.iloc[start : start + rows] for start in range(0, len(chunk), rows)):
            x, unknown = schema.feature_matrix(frame)
            unseen.update(unknown)
            key = torch.from_numpy(to_keys(column_of(frame, schema.key))) if schema.key else None
            yield torch.from_numpy(x), key
    if unseen:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
        message = f"Values that were unseen or rare in training are encoded as unknown: {counts}."
        warnings.warn(message, DerandWarning, stacklevel=2)


def _as_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    columns = {name: finite(frame[name], parse_numbers(frame[name]), "number") for name in frame}
    return pd.DataFrame(columns, frame.index)
