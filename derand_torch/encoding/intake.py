"""What a user passes beside the features, in any container, as pandas columns with one value for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from derand_torch.errors import DerandError

Columns = dict[str, pd.Series]


def count_rows(table: Any) -> int:
    return table.shape[0] if hasattr(table, "shape") else len(table)


def columns_in(values: Any, rows: int, argument: str) -> Columns:
    """One value a row or several, as columns by name. A lone unnamed column is called "group"."""
    if values is None:
        return {}
    values = _in_pandas_or_numpy(values)
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] > 1:
        values = {f"group{place}": column for place, column in enumerate(values.T)}
    if not isinstance(values, Mapping | pd.DataFrame):
        values = {getattr(values, "name", None) or "group": values}
    elif isinstance(values, pd.DataFrame) and values.columns.has_duplicates:
        raise DerandError(f"Two columns of {argument} have the same name. Rename one.")
    return {str(name): one_column(each, rows, argument).rename(str(name)) for name, each in values.items()}


def one_column(values: Any, rows: int, argument: str) -> pd.Series:
    """Named `argument`, and indexed by position."""
    values = _in_pandas_or_numpy(values)
    if isinstance(values, Mapping):
        values = pd.DataFrame(values)
    if values.shape not in ((rows,), (rows, 1)):
        raise DerandError(
            f"There are {rows} rows, but {argument} has shape {list(values.shape)}. "
            "Give one value for each row, and classes rather than one-hot rows."
        )
    column = pd.DataFrame(values).iloc[:, 0].reset_index(drop=True).rename(argument)
    if (
        column.dtype == object and not column.hasnans
    ):  # beside a missing value, long integers would be rounded
        return column.infer_objects()
    kinds = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    return column.map(str, na_action="ignore") if isinstance(kinds.dtype, pd.IntervalDtype) else column


def weights_apart(group: Any, sample_weight: Any) -> tuple[Any, Any]:
    """A dict of columns may hold the weights too, as a batch's does."""
    if not (isinstance(group, Mapping) and "sample_weight" in group):
        return group, sample_weight
    return {name: each for name, each in group.items() if name != "sample_weight"}, group["sample_weight"]


def require_same_order(**arguments: Any) -> None:
    """Rows are paired by position, so pandas objects that hold the same rows in two orders are refused.

    Aligning them would be a guess: a fresh Series beside a shuffled frame is in the right order already.
    """
    indexes = [
        (name, each.index)
        for name, value in arguments.items()
        for each in (value.values() if isinstance(value, Mapping) else [value])
        if isinstance(each, pd.Series | pd.DataFrame)
    ]
    for place, (name, index) in enumerate(indexes):
        for earlier, first in indexes[:place]:
            if len(index) == len(first) and not index.equals(first) and index.isin(first).all():
                raise DerandError(
                    f"{name} has the index of {earlier} in another order, and rows are paired by position. "
                    f"To pair them by index, pass {name}.loc[{earlier}.index]; if the order is right as it "
                    f"is, pass {name}.set_axis({earlier}.index)."
                )


def _in_pandas_or_numpy(values: Any) -> Any:
    if isinstance(values, Mapping | pd.Series | pd.DataFrame):
        return values
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    if isinstance(values, np.ndarray) and values.dtype == np.float16:  # which pandas cannot index
        return values.astype(np.float64)
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)  # with None where it is masked
    if isinstance(values, pd.MultiIndex):
        return values.to_frame(index=False)
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if hasattr(values, "to_pandas"):  # polars and Arrow
        return values.to_pandas(integer_object_nulls=True)
    return np.atleast_1d(np.asarray(values, object if isinstance(values, list | tuple) else None))
