"""Members that are linear heads on one scorer's probabilities of each label and group.

Every rate is linear in the decisions, so the best constrained classifier is linear in those probabilities
(Xian and Zhao, "A Unified Post-Processing Framework for Group Fairness in Classification").
"""

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.forest import Forest
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.linear_bank import Bank, pick
from derand_torch.kernels.projection import Directions, Grid, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.released_paths import moved_from

__getattr__ = moved_from(__name__)

WHOLE = 2**24  # probabilities are integers out of this, which float32 holds exactly
WEIGHT_BITS = 27  # of a head's weights, so that a product with the probabilities stays within float64's 53
_SQUARINGS = 24


def exact_softmax(logits: Tensor) -> Tensor:
    """Over the last axis, with the same bits in every runtime, which `exp` does not give.

    eˣ is taken as (1 + x/n)ⁿ by squaring, and rounded to integers so that their sum has no order.

    >>> exact_softmax(torch.tensor([0.0, 1.0], dtype=torch.float64)).round(decimals=6).tolist()
    [0.268941, 0.731059]
    """
    below_largest = (logits - logits.amax(-1, keepdim=True)).clamp(min=-64)
    power = 1 + below_largest * 2.0**-_SQUARINGS
    for _ in range(_SQUARINGS):
        power *= power
    whole = (power * 2**40).round()
    return whole / whole.sum(-1, keepdim=True)


class LabelModel(SavedModule):
    """From features `[rows, features]` to the probability of each label, float64 `[rows, classes]`."""

    format_version = 2


class ScoreColumn(LabelModel, tag="score_column"):
    """A standardised feature that holds the probability of a positive."""

    feature: int
    mean: float
    scale: float

    def __init__(self, feature: int, mean: float, scale: float) -> None:
        super().__init__(feature=feature, mean=mean, scale=scale)

    def forward(self, x: Tensor) -> Tensor:
        # As tensors, since an exported graph would round plain numbers to float32.
        scale, mean = torch.tensor([self.scale, self.mean], dtype=torch.float64, device=x.device)
        positive = (x[:, self.feature].nan_to_num(0.0).double() * scale + mean).clamp(0, 1)
        return torch.stack([1 - positive, positive], dim=1)


class LinearLogits(LabelModel, tag="linear_logits"):
    """The softmax of one exact projection for each class."""

    grid: Grid
    weight: Tensor
    unit: Tensor
    bias: Tensor

    def __init__(self, grid: Grid, weight: Tensor, unit: Tensor, bias: Tensor) -> None:
        super().__init__(grid=grid, weight=weight, unit=unit, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        (logits,) = self.grid(x, [Directions(self.weight, self.unit)])
        return exact_softmax(logits + self.bias)


class CellProbabilities(SavedModule, tag="cell_chances"):
    """P(label | x) · P(group | x, label) as float32 `[rows, classes · groups]`, out of `WHOLE`.

    The `forest` gives a logit for each label, unless there is a `label` model, and then one for each label
    and group. `odds` `[classes]` multiply the labels' probabilities, for a model trained on other shares.
    """

    format_version = 2
    forest: Forest
    label: LabelModel | None
    odds: Tensor
    groups: int

    def __init__(self, forest: Forest, label: LabelModel | None, odds: Tensor, groups: int) -> None:
        super().__init__(forest=forest, label=label, odds=odds, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        of_label, of_group = self.factors(x)
        return self.joined(of_label, of_group)

    def label_probabilities(self, x: Tensor) -> Tensor:
        """The label model's own, float64 `[rows, classes]`."""
        return self.factors(x)[0] if self.label is None else self.label(x)

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of the label `[rows, classes]`, and of the group `[rows, classes, groups]`."""
        classes = len(self.odds)
        logits = self.forest(x)
        of_label = exact_softmax(logits[:, :classes]) if self.label is None else self.label(x)
        of_group = logits[:, -classes * self.groups :].unflatten(1, (classes, self.groups))
        return of_label, self._from_logits(of_group)

    def joined(self, of_label: Tensor, of_group: Tensor) -> Tensor:
        shifted = (of_label * self.odds * 2**40).round()
        of_label = shifted / shifted.sum(1, keepdim=True)
        return (of_label[..., None] * of_group).mul_(WHOLE).round_().float().flatten(1).contiguous()

    def _from_logits(self, of_group: Tensor) -> Tensor:
        return exact_softmax(of_group)


class OverlappingProbabilities(CellProbabilities, tag="overlapping_probabilities"):
    """For several partitions of the rows, with so many groups each. They have equal shares of the whole."""

    format_version = 3
    sizes: list[int]

    def __init__(self, forest: Forest, label: LabelModel | None, odds: Tensor, sizes: list[int]) -> None:
        SavedModule.__init__(self, forest=forest, label=label, odds=odds, sizes=sizes)
        self.groups = sum(sizes)

    def _from_logits(self, of_group: Tensor) -> Tensor:
        # With the rows innermost, a softmax over so few groups is several times quicker.
        by_partition = of_group.permute(2, 1, 0).contiguous().split(self.sizes)
        shares = [exact_softmax(own.permute(2, 1, 0)) / len(self.sizes) for own in by_partition]
        return torch.cat(shares, -1)


class Heads(Bank, tag="heads"):
    """Network j scores a row with `weight[j]` `[width, cells]` times its probabilities, all integers."""

    format_version = 2
    scorer: CellProbabilities
    weight: Tensor
    features: int

    def __init__(self, scorer: CellProbabilities, weight: Tensor, features: int) -> None:
        super().__init__(scorer=scorer, weight=weight, features=features)

    def shared_scores(self, inputs: Inputs) -> Tensor:
        x = inputs.features()
        if x.shape[1] != self.features:
            raise DerandError(f"The model takes {self.features} features a row, but got {x.shape[1]}.")
        return self.scorer(x)

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        inputs = batch.inputs
        probabilities = self.shared_scores(inputs) if inputs.scores is None else inputs.scores
        scores = probabilities.to(self.weight.device).double() @ self.weight.flatten(0, 1).T.double()
        scores = scores.unflatten(1, tuple(self.weight.shape[:2]))
        return scores if source is None else pick(scores, source)

    def subset(self, networks: Tensor) -> "Heads":
        return self.replace(weight=self.weight[networks])


class TreeLogits(LabelModel, tag="tree_logits"):
    """The softmax of one sum of trees for each class."""

    forest: Forest

    def __init__(self, forest: Forest) -> None:
        super().__init__(forest=forest)

    def forward(self, x: Tensor) -> Tensor:
        return exact_softmax(self.forest(x))
