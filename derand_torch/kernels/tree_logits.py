"""Another library's boosted trees as a model of the label."""

from torch import Tensor

from derand_torch.kernels.forest import Forest
from derand_torch.kernels.heads import LabelModel, exact_softmax


class TreeLogits(LabelModel, tag="tree_logits"):
    """The softmax of one sum of trees for each class."""

    forest: Forest

    def __init__(self, forest: Forest) -> None:
        super().__init__(forest=forest)

    def forward(self, x: Tensor) -> Tensor:
        return exact_softmax(self.forest(x))
