"""Modules whose members are searched for on fixed scores, so that no gradient is needed."""

import warnings
from collections.abc import Sequence
from typing import Any

import lightning as L

from derand_torch.errors import DerandWarning
from derand_torch.fitting.boosted.heads import Scored, score_rows, search_heads
from derand_torch.fitting.boosted.probabilities import FoldedScorer, ScorerRecipe
from derand_torch.fitting.sampling import MAX_BYTES
from derand_torch.fitting.thresholds import Found, thresholds_on_feature
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem
from derand_torch.solvers.rows import Batch
from derand_torch.strategies.base import FitData


class Searching(L.LightningModule):
    """`Lagrangian` calls `search` in place of taking snapshots. Batches are those of `Linear`."""

    max_rows = 2**62  # a search passes over the rows only a few times, so only memory limits them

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

    def __init__(self, problem: Problem, feature: int, group_features: Sequence[int] = ()) -> None:
        super().__init__(problem, outputs=1)
        self.feature = feature
        self.group_features = group_features

    def search(self, data: FitData) -> Found:
        return thresholds_on_feature(data, self.feature, self.group_features)


class Boosted(Searching):
    """Linear heads on boosted probabilities. Its checkpoint holds the trees, so they are boosted once."""

    def __init__(self, problem: Problem, outputs: int, model: ScorerRecipe, smoothing: bool = True) -> None:
        super().__init__(problem, outputs)
        self.recipe = model
        self.smoothing = smoothing
        self.scored: Scored | None = None  # for further searches on the same trees
        self._model: FoldedScorer | None = None

    def search(self, data: FitData) -> Found:
        if data.rows.is_sample:
            message = (
                f"The training rows' features exceed {MAX_BYTES / 2**30:g} GB, so the trees and heads "
                f"are fitted on a weighted sample of {len(data.rows):,} rows. The figures count every row."
            )
            warnings.warn(message, DerandWarning, stacklevel=1)
        self.scored = score_rows(data, self.recipe, model=self._model)
        self._model = self.scored.model
        return search_heads(self.scored, data, smoothing=self.smoothing)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(vars(self._model) if self._model else {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Trees that were saved without their folds are boosted again."""
        if "folds" in checkpoint:
            self._model = FoldedScorer(checkpoint["scorer"], checkpoint["folds"])
