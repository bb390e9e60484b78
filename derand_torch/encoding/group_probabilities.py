"""Groups that are known only as each row's probability of being in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.intake import columns_in
from derand_torch.errors import DerandError
from derand_torch.rates.labels import Labels
from derand_torch.rates.strata import Strata
from derand_torch.tables.text import cell
from derand_torch.tables.values import numbers_in

MAX_COLUMNS = 32

_ROUNDING = 0.005  # of each probability, which may have been saved with two decimals


@dataclass(frozen=True)
class GroupProbabilities:
    """The groups' `names`, and `values` `[rows, groups]` that add up to 1, or to 0 for a row in no group."""

    names: list[str]
    values: Tensor

    @staticmethod
    def of(columns: Sequence[pd.Series]) -> "GroupProbabilities":
        names = [str(column.name) for column in columns]
        if not 2 <= len(set(names)) == len(names) <= MAX_COLUMNS:
            raise DerandError(
                f"Group probabilities need one column for each of 2 to {MAX_COLUMNS} groups, and these are "
                f"{names[: MAX_COLUMNS + 1]}. Beside a single probability p, add a column that holds 1 - p."
            )
        values = np.column_stack([numbers_in(column) for column in columns])
        is_blank = np.isnan(values).all(1)
        for column, own in zip(columns, values.T, strict=True):
            if (wrong := ~is_blank & ~((own > -1e-6) & (own < 1 + 1e-6))).any():
                raise DerandError(
                    f"{cell(column, wrong)}, but a probability is from 0 to 1. Correct it, and divide "
                    "percentages by 100. For a row in no group, leave all its probabilities blank."
                )
        values = np.nan_to_num(values).clip(0, 1)
        totals = values.sum(1)
        if (wrong := ~is_blank & (np.abs(totals - 1) > _ROUNDING * len(names) + 1e-6)).any():
            raise DerandError(
                f"The group probabilities in row {columns[0].index[wrong.argmax()]} (counted from 0) add up "
                f"to {totals[wrong.argmax()]:.3g}, not 1. Give every group a column, and one more for all "
                "others."
            )
        return GroupProbabilities(names, torch.from_numpy(values / np.where(is_blank, 1, totals)[:, None]))

    @staticmethod
    def given(values: Any, rows: int, known: Sequence[str] = ()) -> "GroupProbabilities":
        """From any container. Columns without names are the `known` groups, or else 0, 1, ..."""
        columns = columns_in(values, rows, "group_probabilities")
        is_unnamed = list(columns) == [f"group{place}" for place in range(len(columns))]
        if is_unnamed and not hasattr(values, "keys"):
            names = known if len(known) == len(columns) else list(map(str, range(len(columns))))
            columns = {name: each.rename(name) for name, each in zip(names, columns.values(), strict=True)}
        return GroupProbabilities.of(list(columns.values()))


def require_signal(labels: Labels) -> None:
    if not Strata.of(labels).signal:
        raise DerandError(
            "The group probabilities do not tell the groups apart: they hardly vary between rows, or two "
            "columns rise and fall together. Add such columns into one, or use better estimates."
        )


def no_confidence() -> DerandError:
    return DerandError(
        "A confidence cannot be had with group probabilities, since every gap is then an estimate. "
        "Leave it out, and ask for a smaller slack."
    )
