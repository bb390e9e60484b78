"""A distilled model as it is saved: trees or weights, and a cut. Its kernel is derived from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from derand_torch.distillation.plain_trees import leaves_of, packed, unpacked
from derand_torch.errors import DerandError
from derand_torch.fitting.boosted.trees import Node, compile_forest, words_of
from derand_torch.kernels.curves import Curve
from derand_torch.kernels.deterministic import Deterministic, Vote, whole_weights
from derand_torch.kernels.forest import Columns
from derand_torch.kernels.linear_bank import Bank
from derand_torch.kernels.members import Members
from derand_torch.kernels.output import Output
from derand_torch.kernels.projection import Directions, Grid, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule


class Scorer(Bank):
    """A bank of one network, whose `sums` are exact."""

    format_version = 3
    features: int

    def sums(self, x: Tensor) -> Tensor:
        """Float32 `[rows, features]` to float64 `[rows]`."""
        raise NotImplementedError

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        x = batch.inputs.features()
        if x.shape[1] != self.features:
            raise DerandError(f"The model takes {self.features} features a row, but got {x.shape[1]}.")
        sums = self.sums(x)[:, None]
        return sums[:, None] if source is None else sums

    def subset(self, networks: Tensor) -> Self:
        return self


class Trees(Scorer, tag="trees"):
    """The sum of `packed` trees, which test each of the `columns` after it is divided by its step.

    `leaf_rows` counts the training rows in each leaf. Contributions are measured against those rows.
    """

    nodes: dict[str, Tensor]
    leaf_rows: Tensor
    columns: Columns
    steps: Tensor

    def __init__(
        self, nodes: dict[str, Tensor], leaf_rows: Tensor, columns: Columns, steps: Tensor, features: int
    ) -> None:
        super().__init__(nodes=nodes, leaf_rows=leaf_rows, columns=columns, steps=steps, features=features)
        self.forest = compile_forest([unpacked(nodes)], columns, steps.numpy())

    @staticmethod
    def of(trees: Sequence[Node], columns: Columns, steps: np.ndarray, x: Tensor) -> "Trees":
        """With the leaves' counts of the rows `x`. An empty leaf counts one, so that every share exists."""
        scorer = Trees(packed(trees), torch.zeros(0), columns, torch.from_numpy(steps), x.shape[1])
        counts = scorer.forest.leaf_counts(x).split([words_of(tree) for tree in trees])
        in_use = (own.flatten()[: len(leaves_of(tree))] for tree, own in zip(trees, counts, strict=True))
        scorer.leaf_rows = torch.cat(list(in_use)).clamp(min=1)
        return scorer

    @property
    def trees(self) -> list[Node]:
        return self.forest.plain.outputs[0]

    def sums(self, x: Tensor) -> Tensor:
        return self.forest(x)[:, 0]


class Weights(Scorer, tag="weights"):
    """One exact projection. Contributions are measured against the `mean` of the training rows."""

    grid: Grid
    weight: Tensor
    unit: Tensor
    mean: Tensor

    def __init__(self, grid: Grid, weight: Tensor, unit: Tensor, mean: Tensor) -> None:
        super().__init__(grid=grid, weight=weight, unit=unit, mean=mean)
        self.features = grid.width

    @staticmethod
    def of(coefficients: Tensor, grid: Grid, x: Tensor) -> "Weights":
        directions = grid.directions(coefficients[None])
        return Weights(grid, directions.weight[0], directions.unit, x.mean(0).double())

    @property
    def coefficients(self) -> Tensor:
        """What multiplies each feature, once the grid has rounded it."""
        return self.weight * self.unit * self.grid.scale.double()

    def sums(self, x: Tensor) -> Tensor:
        (sums,) = self.grid(x, [Directions(self.weight[None], self.unit)])
        return sums[:, 0]


class Cut(Vote, tag="cut"):
    """Accepts a row whose sum is above the `cut`. To the rest of the package it is an ensemble of one."""

    format_version = 3
    has_own_calibration = True
    scorer: Scorer
    cut: float

    def __init__(self, scorer: Scorer, cut: float) -> None:
        SavedModule.__init__(self, scorer=scorer, cut=cut)
        self.register_buffer("weights", whole_weights(torch.ones(1)), persistent=False)
        self.members = Members(
            asdict(Output("binary")),
            Grid.fit(torch.ones(1, scorer.features)),  # nothing is projected on it
            scorer,
            source=torch.zeros(1, dtype=torch.long),
            offsets=torch.tensor([[-cut]], dtype=torch.float64),
            row={"shape": [scorer.features], "floating": True},
        )

    def decide(self, batch: ProjectedBatch) -> Tensor:
        return self.members(batch)[:, 0]

    def margins(self, x: Tensor) -> Tensor:
        """Above zero exactly for the accepted rows."""
        return self.scorer.sums(x.to(self.weights.device, torch.float32)) - self.cut


class OneCut(Cut, tag="one_cut"):
    """A cut whose scorer is `Trees` or `Weights`."""


@dataclass(frozen=True)
class Plain:
    """All that a distilled model computes from its features, for writers of other formats.

    A row's margin is the `scorer`'s sum less the `cut`, and the row is accepted if that is above zero.
    Its score is the logistic function of `link`, a rising broken line, at the margin.
    """

    scorer: Trees | Weights
    cut: float
    link: Curve


def not_one_cut(wanted_by: str) -> str:
    return (
        f"{wanted_by} needs a model that is one score with one cut, and this one is not. "
        "Train it with +strategy=distill (in Python, strategy=dr.Distill())."
    )


def plain(model: Deterministic, wanted_by: str) -> Plain:
    if not isinstance(model, OneCut):
        raise DerandError(not_one_cut(wanted_by))
    assert isinstance(model.scorer, Trees | Weights)
    (link,) = model.origin["calibration"]
    return Plain(model.scorer, model.cut, link)
