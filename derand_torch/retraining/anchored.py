"""The successor of a model that is not one score. It holds that model, and leans to its decisions."""

from torch import Tensor

from derand_torch.distillation.one_cut import Scorer
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.retraining.recoding import Recoding


class Anchor(Scorer, tag="anchor"):
    """One where an earlier `model` accepts the row, and else minus one."""

    model: Deterministic
    recoding: Recoding

    def __init__(self, model: Deterministic, recoding: Recoding, features: int) -> None:
        super().__init__(model=model, recoding=recoding, features=features)

    def sums(self, x: Tensor) -> Tensor:
        return 2 * self.model(self.recoding(x)).double() - 1


class Anchored(Scorer, tag="anchored"):
    """A `scorer` plus `pull` times the `anchor`. Later retrains change only those two, so none nests."""

    scorer: Scorer
    anchor: Anchor
    pull: float

    def __init__(self, scorer: Scorer, anchor: Anchor, pull: float) -> None:
        super().__init__(scorer=scorer, anchor=anchor, pull=pull)
        self.features = scorer.features

    def sums(self, x: Tensor) -> Tensor:
        sums = self.scorer.sums(x)
        return sums + sums.new_tensor(self.pull) * self.anchor.sums(x)
