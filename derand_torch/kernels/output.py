"""What a model's scores mean: the one place where binary, multi-head, multiclass and regression differ."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["binary", "multiclass", "regression"]


@dataclass(frozen=True)
class Output:
    kind: Kind
    width: int = 1  # scores per row: heads if binary, classes if multiclass
    bounded: bool = False  # regression onto [0, 1]

    @property
    def classes(self) -> int:
        return {"binary": 2, "multiclass": self.width, "regression": 1}[self.kind]

    @property
    def is_one_label(self) -> bool:
        """Whether a row gets a single class, so that the ensemble is a distribution over classes."""
        return self.kind == "multiclass" or (self.kind == "binary" and self.width == 1)

    def decide(self, scores: Tensor) -> Tensor:
        """Scores `[..., width]` to decisions `[...]`, or `[..., heads]` with several heads."""
        if self.kind == "multiclass":
            return scores.argmax(-1)
        if self.kind == "regression":
            return (scores.clamp(0, 1) if self.bounded else scores)[..., 0].float()
        return (scores > 0).long() if self.width > 1 else (scores[..., 0] > 0).long()

    def indicators(self, decisions: Tensor) -> Tensor:
        """Decisions to float64 `[..., width]`: each head's 0 or 1, a one-hot class, or the value itself."""
        if self.kind == "multiclass":
            return (decisions[..., None] == torch.arange(self.width, device=decisions.device)).double()
        return decisions.double() if self.width > 1 else decisions.double()[..., None]
