"""Users' rows and columns in any container, as numbers to hash or as names.

Each cell is read by its value alone, because pandas infers other types for one row than for many.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError

_NUMBERS = 2**22  # made dense at once
_TRUTHS = {"true": 1.0, "false": 0.0}


def matrices(table: Any, rows: np.ndarray, columns: Sequence[Any] | None = None) -> Iterator[Tensor]:
    """The given `rows` in float32 blocks. Of a DataFrame, `columns` are taken if it has them all."""
    if isinstance(table, pd.DataFrame):
        table = table[list(columns)] if columns is not None and set(columns) <= set(table.columns) else table
    elif hasattr(table, "tocsr"):
        table = table.tocsr()
    else:
        table = np.asarray(table, object if isinstance(table, list | tuple) else None).reshape(len(table), -1)
    step = max(1, _NUMBERS // max(1, table.shape[1]))
    for start in range(0, len(rows), step):
        block = getattr(table, "iloc", table)[rows[start : start + step]]
        yield torch.from_numpy(_matrix(block.toarray() if hasattr(table, "tocsr") else block)).float()


def count(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def plain(values: Any) -> Any:
    """Tensors, on whichever device, as arrays."""
    if isinstance(values, dict):
        return {name: plain(column) for name, column in values.items()}
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def numbers(result: Any, rows: int) -> np.ndarray:
    """What a user's function returned for `rows` rows, as float64 `[rows, width]`."""
    values = np.array(plain(result), np.float64, ndmin=1)
    if len(values) != rows or values.ndim > 2:
        raise DerandError(
            f"The model gave shape {list(values.shape)} for {rows} rows. It must answer each row."
        )
    return values.reshape(rows, -1)


def name_of(cell: Any) -> str:
    """One spelling for a group or label, whichever type it came in.

    >>> name_of(1.0), name_of("1"), name_of(True), name_of(" Female")
    ('1', '1', '1', 'Female')
    """
    value = _value(cell)
    return value if isinstance(value, str) else f"{value + 0.0:.15g}"


def columns_in(groups: Any, rows: int, argument: str) -> dict[str, np.ndarray]:
    """One value a row or several, as columns by name. A lone unnamed column is called "group"."""
    if isinstance(groups, Mapping | pd.DataFrame):
        columns = {str(name): np.asarray(values) for name, values in groups.items()}
    else:
        values = np.atleast_1d(np.asarray(groups, object if isinstance(groups, list | tuple) else None))
        several = list(values.T) if values.ndim > 1 else [values]
        name = getattr(groups, "name", None) or "group"
        columns = {f"{name}{index or ''}": column for index, column in enumerate(several)}
    if wrong := [column.shape for column in columns.values() if column.shape != (rows,)]:
        raise DerandError(f"There are {rows} rows, but {argument} has shape {list(wrong[0])}. Give one each.")
    return columns


def factorize(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each row's index into the sorted combinations of names that occur."""
    codes: np.ndarray = np.zeros(len(columns[0]), np.int64)
    found: list[tuple[str, ...]] = [()]
    for column in columns:
        own, cells = pd.factorize(column, use_na_sentinel=False)
        codes, pairs = pd.factorize(codes * len(cells) + own)
        found = [(*found[pair // len(cells)], name_of(cells[pair % len(cells)])) for pair in pairs]
    order = {names: index for index, names in enumerate(sorted(set(found)))}
    return np.array([order[names] for names in found], np.int64)[codes], list(order)


def _matrix(block: pd.DataFrame | np.ndarray) -> np.ndarray:
    kinds = [dtype.kind for dtype in block.dtypes] if isinstance(block, pd.DataFrame) else [block.dtype.kind]
    if set(kinds) <= set("biuf"):
        return _floats(block) if isinstance(block, pd.DataFrame) else np.asarray(block, np.float64, order="C")
    return np.column_stack([_column(column) for _, column in pd.DataFrame(block).items()])


def _floats(numbers: pd.DataFrame | pd.Series) -> np.ndarray:
    return np.array(numbers.to_numpy(np.float64, na_value=np.nan), order="C")


def _column(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return _floats(column)
    codes, cells = pd.factorize(column)
    return np.array([*map(_number, cells), np.nan])[codes]


def _number(cell: Any) -> float:
    """Text becomes one of the 2²⁴ fractions that float32 holds exactly."""
    if isinstance(value := _value(cell), str):
        return int.from_bytes(blake2b(value.encode(errors="replace"), digest_size=3).digest()) / 2**24
    return value


def _value(cell: Any) -> float | str:
    if pd.isna(cell):
        return np.nan
    if isinstance(cell, date | np.datetime64):
        return str(pd.Timestamp(cell)).removesuffix(" 00:00:00")
    try:
        return float(cell)
    except (TypeError, ValueError):
        text = str(cell).strip()
        return _TRUTHS.get(text.lower(), text)
