"""A bank of any networks."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.kernels.banks import Bank, pick
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.projection import ProjectedBatch

_NETWORK_BLOCK = 2**18  # input numbers per call of a network, which bounds its activations

Entry = int | str | None


class NetworkBank(Bank, tag="network_bank"):
    """Any networks, run in float64 unless they cannot be.

    `path` is the attribute at which the network sat in the user's module. `entry` picks the scores out of a
    tuple or dict, where that is what the network returns.
    """

    networks: nn.ModuleList
    width: int
    float64: bool
    path: str
    entry: Entry

    def __init__(
        self, networks: Sequence[nn.Module], width: int, float64: bool, path: str = "", entry: Entry = None
    ) -> None:
        super().__init__(
            networks=nn.ModuleList(networks), width=width, float64=float64, path=path, entry=entry
        )
        self.networks.to(torch.float64 if float64 else torch.float32).requires_grad_(False)

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        inputs = batch.inputs
        device = batch.inputs.tensors()[0].device
        if source is None or torch.compiler.is_exporting() or device.type == "meta":
            scores = torch.stack([self._run(network, inputs) for network in self.networks], dim=1)
            return scores if source is None else pick(scores, source)
        scores = torch.empty(inputs.rows, self.width, dtype=torch.float64, device=device)
        for index, network in enumerate(self.networks):
            for rows in (source == index).nonzero()[:, 0].split(_rows_per_call(inputs)):
                if len(rows):
                    scores[rows] = self._run(network, inputs.select(rows))
        return scores

    def _run(self, network: nn.Module, inputs: Inputs) -> Tensor:
        dtype = torch.float64 if self.float64 else torch.float32
        return scores_of(network, inputs, self.width, self.entry, dtype).double()

    def subset(self, networks: Tensor) -> "NetworkBank":
        return self.replace(networks=[self.networks[index] for index in networks.tolist()])


def scores_of(network: nn.Module, inputs: Inputs, width: int, entry: Entry, dtype: torch.dtype) -> Tensor:
    """A network's scores `[rows, width]`, computed a block of rows at a time from float32 inputs."""

    def run(block: Inputs) -> Tensor:
        block = block.map(lambda x: x.float().to(dtype) if x.is_floating_point() else x)
        scores = network(*block.args, **block.kwargs)
        return (scores if isinstance(scores, Tensor) else scores[entry]).reshape(-1, width)

    if torch.compiler.is_exporting():
        return run(inputs)
    with torch.no_grad():
        return torch.cat([run(inputs[block]) for block in inputs.blocks(_rows_per_call(inputs))])


def _rows_per_call(inputs: Inputs) -> int:
    per_row = sum(tensor.shape[1:].numel() for tensor in inputs.tensors())
    return min(4096, max(1, _NETWORK_BLOCK // per_row))


def network_bank(networks: Sequence[nn.Module], inputs: Inputs, width: int, **location: Any) -> NetworkBank:
    device = inputs.tensors()[0].device
    probe = ProjectedBatch(inputs[:2], None, None)
    try:
        bank = NetworkBank([deepcopy(each).to(device) for each in networks], width, True, **location)
        bank(probe)
    except RuntimeError:  # a forward that casts to float32 itself cannot meet float64 weights
        bank = NetworkBank([deepcopy(each).to(device) for each in networks], width, False, **location)
        bank(probe)
    return bank
