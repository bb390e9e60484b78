"""What a bank of networks is, and the bank of linear ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import Directions, Grid, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule


class Bank(SavedModule):
    """The networks that members score with. Called on a batch, it gives `[rows, networks, width]`.

    Given each row's own network as `source`, it gives only that one's scores, `[rows, width]`.
    """

    def subset(self, networks: Tensor) -> "Bank":
        raise NotImplementedError

    def shared_scores(self, inputs: Inputs) -> Tensor | None:
        """What all the networks start from, if they are heads on one scorer."""
        return None

    def known_scores(self, inputs: Inputs) -> dict[str, Tensor]:
        """`inputs.known`, with the scores of those networks that are too costly to run twice."""
        return inputs.known


class Zero(SavedModule, tag="zero"):
    """The network of a constant member."""

    width: int

    def __init__(self, width: int) -> None:
        super().__init__(width=width)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        first = Inputs(args, kwargs).tensors()[0]
        return first.new_zeros(first.shape[0], self.width, dtype=torch.float64)


class LinearBank(Bank, tag="linear_bank"):
    """Linear networks as one exact matrix product."""

    directions: Directions
    bias: Tensor  # [networks, width]

    def __init__(self, directions: Directions, bias: Tensor) -> None:
        super().__init__(directions=directions, bias=bias)

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        if (given := batch.inputs.features().shape[1]) != (width := self.directions.weight.shape[1]):
            raise DerandError(f"The model takes {width} features a row, but got {given}.")
        scores = batch.along(self.directions).unflatten(1, tuple(self.bias.shape))
        return (
            scores + self.bias if source is None else pick(scores, source) + self.bias.index_select(0, source)
        )

    def subset(self, networks: Tensor) -> "LinearBank":
        rows = torch.arange(self.bias.numel(), device=self.bias.device).view_as(self.bias)[networks].flatten()
        return LinearBank(
            Directions(self.directions.weight[rows], self.directions.unit[rows]), self.bias[networks]
        )


def pick(per_choice: Tensor, choice: Tensor) -> Tensor:
    """Row i's entry `choice[i]` of `[rows, choices, width]`."""
    return per_choice.gather(1, choice[:, None, None].expand(-1, 1, per_choice.shape[2]))[:, 0]


def linear_bank(networks: Sequence[nn.Module], grid: Grid, width: int) -> LinearBank:
    weight = torch.zeros(len(networks), width, grid.width, dtype=torch.float64)
    bias = torch.zeros(len(networks), width, dtype=torch.float64)
    for index, network in enumerate(networks):
        if isinstance(network, nn.Linear):
            weight[index] = network.weight.detach()
            bias[index] = 0 if network.bias is None else network.bias.detach()
    return LinearBank(grid.directions(weight.flatten(0, 1)), bias)
