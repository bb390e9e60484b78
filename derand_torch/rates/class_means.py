"""Multiclass objectives that are not linear: means of the per-class accuracies. Higher is better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.basic import tpr
from derand_torch.rates.expressions import Basic, Rate

_SMOOTHING = 1e-3  # keeps the gradient finite where a class has no correct row

MEANS: dict[str, Callable[[Tensor], Tensor]] = {
    "gmean": lambda accuracy: accuracy.log().mean(-1).exp(),
    "hmean": lambda accuracy: 1 / (1 / accuracy).mean(-1),
    "qmean": lambda accuracy: 1 - (1 - accuracy).square().mean(-1).sqrt(),
    "worst_class": lambda accuracy: accuracy.amin(-1),
}


@dataclass(frozen=True, repr=False)
class ClassMean(Rate):
    name: str

    def __post_init__(self) -> None:
        if self.name not in MEANS:
            raise DerandError(f"There is no mean {self.name!r}. {nearest(self.name, MEANS)}")

    def leaves(self) -> Iterator[Basic]:
        yield tpr()

    def gradient(self, accuracy: Tensor) -> Tensor:
        return torch.func.grad(MEANS[self.name])(accuracy.clamp(_SMOOTHING, 1 - _SMOOTHING))

    def __str__(self) -> str:
        return f"{self.name}()"
