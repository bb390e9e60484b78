"""From the features of a wider encoding back to those that an earlier model was trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.features import Feature, Levels, OneHot, Ranks
from derand_torch.encoding.inheritance import counterpart
from derand_torch.encoding.schema import Schema, one_hot_runs
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.saved_module import SavedModule


class Move(NamedTuple):
    """Where an old column is among the new features.

    If it has codes, the new ones count in `step`, and `values` are the old column's for each of them.
    """

    span: range
    step: float = 1.0
    values: np.ndarray | None = None


Moves = dict[range, Move]  # by the old features of a number, or of a run


def moves_between(old: Schema, new: Schema) -> Moves:
    places = {id(feature): span for feature, span in new.placed_features()}
    moves: Moves = {}
    for feature, span in old.placed_features():
        wider = counterpart(feature, new.features)
        assert wider is not None
        moves.update(_moves(feature, span, wider, places[id(wider)]))
    return moves


def _moves(old: Feature, span: range, new: Feature, new_span: range) -> Iterator[tuple[range, Move]]:
    if isinstance(old, OneHot) and isinstance(new, OneHot):
        examples = pd.Series([*new.levels, np.nan][: len(new_span)], dtype=object)
        one_hot, _ = (replace(old, closed=False) if isinstance(old, Levels) else old).encode(examples)
        yield span, Move(new_span, values=np.append(0.0, one_hot @ np.arange(1, len(span) + 1)))
    elif isinstance(old, Ranks) and isinstance(new, Ranks):
        codes = np.searchsorted(old.edges, [*new.edges, np.inf]) + 1
        yield span, Move(new_span, new.step, np.append(0, codes) * old.step)
    else:
        yield span, Move(new_span[: len(span)])
        yield from ((span[at : at + 1], Move(new_span[at : at + 1])) for at in range(len(span)))


def moved_columns(columns: Columns, moves: Moves) -> tuple[Columns, list[Move]]:
    """The same columns in the same order, among the new features; and the move of each."""
    own = [moves[span] for span in columns.spans()]
    return columns_over([move.span for move in own], len(columns.numbers)), own


def columns_over(spans: Sequence[range], numbers: int) -> Columns:
    """The first so many `spans` are numbers, and the rest are runs."""
    starts = torch.tensor([span.start for span in spans[:numbers]], dtype=torch.long)
    return Columns(starts, [[span.start, len(span)] for span in spans[numbers:]])


class Recoding(SavedModule, tag="recoding"):
    """Gives an earlier model its own features, bit for bit.

    Attributes:
        tables: For each of the `columns`, its earlier value by its code, which counts in its entry in
            `steps`. A column with an empty table is as it was.
        source: The column of each earlier feature.
        level: For a one-hot feature, the code at which it is one. Else zero.
    """

    format_version = 3
    columns: Columns
    steps: Tensor
    tables: list[Tensor]
    source: Tensor
    level: Tensor
    table: Tensor
    starts: Tensor
    is_coded: Tensor

    def __init__(
        self, columns: Columns, steps: Tensor, tables: list[Tensor], source: Tensor, level: Tensor
    ) -> None:
        super().__init__(columns=columns, steps=steps, tables=tables, source=source, level=level)
        sizes = torch.tensor([len(table) for table in tables])
        self.register_buffer("table", torch.cat([*tables, steps.new_zeros(1)]), persistent=False)
        self.register_buffer("starts", sizes.cumsum(0) - sizes, persistent=False)
        self.register_buffer("is_coded", sizes > 0, persistent=False)

    @staticmethod
    def identity(schema: Schema) -> "Recoding":
        width = len(schema.feature_names)
        columns = Columns.of_all(width, one_hot_runs(schema))
        source = torch.zeros(width, dtype=torch.long)
        level = torch.zeros(width, dtype=torch.long)
        for column, span in enumerate(columns.spans()):
            source[span.start : span.stop] = column
            if column >= len(columns.numbers):
                level[span.start : span.stop] = torch.arange(1, len(span) + 1)
        steps = torch.ones(len(columns), dtype=torch.float64)
        return Recoding(columns, steps, [steps.new_zeros(0) for _ in steps], source, level)

    def moved(self, moves: Moves) -> "Recoding":
        """The same result, from the features of a wider encoding still."""
        columns, own = moved_columns(self.columns, moves)
        tables = []
        for move, step, table in zip(own, self.steps, self.tables, strict=True):
            values = table if move.values is None else torch.from_numpy(move.values)
            tables.append(table[(values / step).long()] if len(table) else values)
        steps = torch.tensor([move.step for move in own], dtype=torch.float64)
        return self.replace(columns=columns, steps=steps, tables=tables)

    def forward(self, x: Tensor) -> Tensor:
        values = self.columns(x)
        codes = torch.where(self.is_coded, values / self.steps, 0.0).long()
        places = (codes + self.starts).clamp(0, len(self.table) - 1)
        spread = torch.where(self.is_coded, self.table[places], values).index_select(1, self.source)
        return torch.where(self.level > 0, (spread == self.level).double(), spread).float()
