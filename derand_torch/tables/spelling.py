"""What the reader knows of how a file writes numbers and dates, carried along in `DataFrame.attrs`."""

from dataclasses import dataclass
from typing import Self

import pandas as pd
import pyarrow as pa

from derand_torch.tables.options import DETECT, ReadOptions
from derand_torch.tables.text import distinct


@dataclass(frozen=True, eq=False)
class Spelling:
    stated: ReadOptions = DETECT
    separator: str | None = None  # a comma for Parquet too, "" for a workbook, and None for a user's frame
    first_chunk: pd.DataFrame | None = None

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # pandas copies `attrs` with every column that is taken

    def evidence(self, name: object, texts: pa.Array) -> pa.Array:
        """A column's `texts` and those of its first chunk, so that all its chunks are read alike."""
        first = None if self.first_chunk is None else self.first_chunk.get(name)
        if first is None or not pd.api.types.is_string_dtype(first.dtype):
            return texts
        return pa.concat_arrays([texts, distinct(first)[1]])


def spelling_of(column: pd.Series) -> Spelling:
    return column.attrs.get("spelling") or Spelling()
