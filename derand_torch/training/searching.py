"""Modules whose members are searched for on fixed scores, so that no gradient is needed."""

from collections.abc import Sequence
from typing import Any

import lightning as L

from derand_torch.fitting.sampling import MAX_ROWS
from derand_torch.fitting.thresholds import Found, thresholds_on_feature
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem
from derand_torch.solvers.rows import Batch
from derand_torch.strategies.base import FitData


class Searching(L.LightningModule):
    """`Lagrangian` calls `search` in place of taking snapshots. Batches are those of `Linear`."""

    max_rows = MAX_ROWS

    def __init__(self, problem: Problem, outputs: int) -> None:
        super().__init__()
        self.problem = problem
        self.outputs = outputs
        self.automatic_optimization = False

    def search(self, data: FitData) -> Found:
        raise NotImplementedError

    def rows_in(self, batch: Sequence[Any]) -> Batch:
        x, *labels = batch
        return Inputs((x,)), Labels.of(*labels)

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        """There is nothing to descend."""

    def configure_optimizers(self) -> None:
        return None


class Thresholds(Searching):
    """Thresholds on one feature. With the one-hot `group_features`, each group has its own."""

    max_rows = 2**62  # a search costs little more than one sort, so only memory limits the rows

    def __init__(self, problem: Problem, feature: int, group_features: Sequence[int] = ()) -> None:
        super().__init__(problem, outputs=1)
        self.feature = feature
        self.group_features = group_features

    def search(self, data: FitData) -> Found:
        return thresholds_on_feature(data, self.feature, self.group_features)
