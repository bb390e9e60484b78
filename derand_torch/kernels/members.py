"""An ensemble's members. Each is a network plus an offset to its scores, so many can share one network."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.output import Output
from derand_torch.kernels.projection import Directions, Grid, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule

_NETWORK_BLOCK = 2**18  # input numbers per call of a network, which bounds its activations

Entry = int | str | None


class Zero(SavedModule, tag="zero"):
    """The network of a constant member."""

    width: int

    def __init__(self, width: int) -> None:
        super().__init__(width=width)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        first = Inputs(args, kwargs).tensors()[0]
        return first.new_zeros(first.shape[0], self.width, dtype=torch.float64)


class LinearBank(SavedModule, tag="linear_bank"):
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


class NetworkBank(SavedModule, tag="network_bank"):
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


def pick(per_choice: Tensor, choice: Tensor) -> Tensor:
    """Row i's entry `choice[i]` of `[rows, choices, width]`."""
    return per_choice.gather(1, choice[:, None, None].expand(-1, 1, per_choice.shape[2]))[:, 0]


class Members(SavedModule, tag="members"):
    """Member j scores with network `source[j]` of the bank, and adds `offsets[j]`.

    `reads` lists the entries that the networks read where their input is a dict. The others, such as a
    batch's labels, are ignored and never hashed. Where the input is one tensor, `row` gives the `shape` of
    a row and whether it is `floating`.
    """

    grid: Grid
    bank: LinearBank | NetworkBank
    source: Tensor
    offsets: Tensor
    reads: list[str] | None
    row: dict[str, Any] | None

    def __init__(
        self,
        meaning: dict[str, Any],
        grid: Grid,
        bank: LinearBank | NetworkBank,
        source: Tensor,
        offsets: Tensor,
        reads: list[str] | None = None,
        row: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            meaning=meaning, grid=grid, bank=bank, source=source, offsets=offsets, reads=reads, row=row
        )
        self.output = Output(**meaning)

    @staticmethod
    def of(
        networks: Sequence[nn.Module],
        output: Output,
        inputs: Inputs,
        source: Tensor | None = None,
        offsets: Tensor | None = None,
        **location: Any,
    ) -> "Members":
        """Freeze copies of `networks` for rows like `inputs`. By default each network is one member."""
        features = inputs.features()
        grid = Grid.fit(features)
        device = features.device
        if source is None or offsets is None:
            source = torch.arange(len(networks))
            offsets = torch.zeros(len(networks), output.width)
        bank: LinearBank | NetworkBank
        if all(type(network) in (nn.Linear, Zero) for network in networks):
            bank = _linear_bank(networks, grid, output.width)
        else:
            bank = _network_bank(networks, inputs, output.width, **location)
        reads = sorted(inputs.args[0]) if inputs.args and isinstance(inputs.args[0], Mapping) else None
        return Members(asdict(output), grid, bank, source, offsets.double(), reads, _row_of(inputs)).to(
            device
        )

    def __len__(self) -> int:
        return len(self.source)

    def subset(self, chosen: Tensor) -> "Members":
        chosen = chosen.to(self.source.device)
        networks, source = self.source[chosen].unique(return_inverse=True)
        bank = self.bank.subset(networks)
        return self.replace(bank=bank, source=source, offsets=self.offsets[chosen])

    def project(self, inputs: Inputs, key: Tensor | None = None, *readers: nn.Module) -> ProjectedBatch:
        if self.reads is not None:
            first, *rest = inputs.args
            inputs = Inputs(({name: first[name] for name in self.reads}, *rest), inputs.kwargs)
        if self.row and self.row["floating"]:  # so that 3 hashes as 3.0 does, and float64 is read once
            inputs = inputs.map(Tensor.float)
        return ProjectedBatch(inputs, key, self.grid, self, *readers)

    def forward(self, batch: ProjectedBatch, member: Tensor | None = None) -> Tensor:
        """Every member's decision `[rows, members, ...]`, or only that of each row's own `member`."""
        if member is None:
            return self.output.decide(self.bank(batch).index_select(1, self.source) + self.offsets)
        scores = self.bank(batch, self.source.index_select(0, member))
        return self.output.decide(scores + self.offsets.index_select(0, member))


def _row_of(inputs: Inputs) -> dict[str, Any] | None:
    if len(inputs.args) != 1 or inputs.kwargs or not isinstance(x := inputs.args[0], Tensor):
        return None
    return {"shape": list(x.shape[1:]), "floating": x.is_floating_point()}


def _linear_bank(networks: Sequence[nn.Module], grid: Grid, width: int) -> LinearBank:
    weight = torch.zeros(len(networks), width, grid.width, dtype=torch.float64)
    bias = torch.zeros(len(networks), width, dtype=torch.float64)
    for index, network in enumerate(networks):
        if isinstance(network, nn.Linear):
            weight[index] = network.weight.detach()
            bias[index] = 0 if network.bias is None else network.bias.detach()
    return LinearBank(grid.directions(weight.flatten(0, 1)), bias)


def _network_bank(networks: Sequence[nn.Module], inputs: Inputs, width: int, **location: Any) -> NetworkBank:
    device = inputs.tensors()[0].device
    probe = ProjectedBatch(inputs[:2], None, None)
    try:
        bank = NetworkBank([deepcopy(each).to(device) for each in networks], width, True, **location)
        bank(probe)
    except RuntimeError:  # a forward that casts to float32 itself cannot meet float64 weights
        bank = NetworkBank([deepcopy(each).to(device) for each in networks], width, False, **location)
        bank(probe)
    return bank
