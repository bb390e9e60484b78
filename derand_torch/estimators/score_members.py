"""Members whose scorer is another library's model. Its result comes with the rows."""

from dataclasses import asdict

import torch
from torch import Tensor

from derand_torch.kernels.heads import LabelModel
from derand_torch.kernels.linear_bank import Bank, pick
from derand_torch.kernels.members import Members
from derand_torch.kernels.output import Output
from derand_torch.kernels.projection import Grid, ProjectedBatch


class _Thresholds(Bank):
    """A row brings its score and its side. Network j subtracts `thresholds[j, side]`."""

    thresholds: Tensor

    def __init__(self, thresholds: Tensor) -> None:
        super().__init__(thresholds=thresholds)

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        assert batch.inputs.scores is not None
        score, side = batch.inputs.scores.unbind(1)
        margins = (score[:, None] - self.thresholds.T[side.long()])[..., None]
        return margins if source is None else pick(margins, source)

    def subset(self, networks: Tensor) -> "_Thresholds":
        return _Thresholds(self.thresholds[networks])


class ThresholdMembers(Members):
    by_probability = True

    @staticmethod
    def at(thresholds: Tensor, grid: Grid) -> "ThresholdMembers":
        """One member for each row of `thresholds` `[members, sides]`."""
        offsets = thresholds.new_zeros(len(thresholds), 1)
        meaning = asdict(Output("binary"))
        return ThresholdMembers(
            meaning, grid, _Thresholds(thresholds), torch.arange(len(thresholds)), offsets
        )


class Probabilities(Members):
    """An ensemble that is known only by each row's probability of each outcome. Those stand for its votes."""

    by_probability = True

    @staticmethod
    def on(grid: Grid) -> "Probabilities":
        meaning = asdict(Output("multiclass"))
        return Probabilities(meaning, grid, Bank(), torch.zeros(1, dtype=torch.long), torch.zeros(1, 1))

    def forward(self, batch: ProjectedBatch, member: Tensor | None = None) -> Tensor:
        assert batch.inputs.scores is not None
        return batch.inputs.scores

    def mass(self, votes: Tensor, weights: Tensor) -> Tensor:
        return votes * weights.sum()

    def contested(self, votes: Tensor) -> Tensor:
        return votes.amax(1) < 1


class Elsewhere(LabelModel, tag="elsewhere"):  # only a pickle holds this tag
    """Holds the place of a label model that stays in its own library. Its results come with the rows."""

    classes: int

    def __init__(self, classes: int) -> None:
        super().__init__(classes=classes)

    def forward(self, x: Tensor) -> Tensor:
        return x.new_full((len(x), self.classes), 1 / self.classes, dtype=torch.float64)
