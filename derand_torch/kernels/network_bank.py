"""Banks of any networks."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any, Self
from uuid import uuid4

import torch
from torch import Tensor, nn

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.linear_bank import Bank, Zero, pick
from derand_torch.kernels.plain import owner_of
from derand_torch.kernels.prefix import tape_only
from derand_torch.kernels.projection import ProjectedBatch
from derand_torch.kernels.running import LARGE, Entry, blocks_of, scores_of_all, weight_count, work_of

_LIGHT = 0.1  # of the prefix's work, for all that follows it


class NetworkBank(Bank, tag="network_bank"):
    """Any networks, run in float64 or in float32.

    `path` is the attribute at which the network sat in the user's module. `entry` picks the scores out of a
    tuple or dict, where that is what the network returns. `names` are the networks' keys in `Inputs.known`.
    """

    networks: nn.ModuleList
    width: int
    float64: bool
    path: str
    entry: Entry

    def __init__(
        self,
        networks: Sequence[nn.Module],
        width: int,
        float64: bool,
        path: str = "",
        entry: Entry = None,
        **more: Any,
    ) -> None:
        super().__init__(
            networks=nn.ModuleList(networks), width=width, float64=float64, path=path, entry=entry, **more
        )
        self.names = [uuid4().hex for _ in networks]
        self.dtype = torch.float64 if float64 else torch.float32
        self._is_large = any(weight_count(network) > LARGE for network in self.trained()[:1])
        for network in self.trained():
            network.to(self.dtype).requires_grad_(False)

    @property
    def needs_float64(self) -> bool:
        return self.float64

    def trained(self) -> list[nn.Module]:
        return [network for network in self.networks if not isinstance(network, Zero)]

    def costs_one_network(self) -> bool:
        """Whether running all the networks on a row costs hardly more than running one."""
        return len(self.trained()) <= 1

    def forward(self, batch: ProjectedBatch, source: Tensor | None = None) -> Tensor:
        inputs = batch.arguments
        everyone = range(len(self.networks))
        if inputs.known and inputs.known.keys() >= set(self.names):
            scores = torch.stack([inputs.known[name].double() for name in self.names], dim=1)
        elif source is None or torch.compiler.is_exporting() or source.is_meta:
            scores = self._run(everyone, inputs)
        else:
            scores = torch.empty(len(source), self.width, dtype=torch.float64, device=source.device)
            for index in source.unique().tolist():
                rows = (source == index).nonzero()[:, 0]
                scores[rows] = self._run([index], inputs.select(rows))[:, 0]
            return scores
        return scores if source is None else pick(scores, source)

    def known_scores(self, inputs: Inputs) -> dict[str, Tensor]:
        missing = [index for index, name in enumerate(self.names) if name not in inputs.known]
        if self.float64 or not missing:  # a network in float64 is small, and cheap to run again
            return inputs.known
        scores = self._run(missing, inputs).float().unbind(1)
        return inputs.known | {self.names[index]: own for index, own in zip(missing, scores, strict=True)}

    def subset(self, networks: Tensor) -> Self:
        bank = self.replace(networks=[self.networks[index] for index in networks.tolist()])
        bank.names = [self.names[index] for index in networks.tolist()]
        return bank

    def in_precision(self, dtype: torch.dtype) -> Self:
        if dtype == self.dtype:
            return self
        return self.replace(networks=deepcopy(list(self.networks)), float64=dtype == torch.float64)

    def _run(self, chosen: Sequence[int], inputs: Inputs) -> Tensor:
        networks = [self.networks[index] for index in chosen]
        blocks = blocks_of(inputs, self._is_large)
        return torch.cat([scores_of_all(networks, b, self.width, self.entry, self.dtype) for b in blocks])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for network in self.trained():
            for tensor in list(chain(network.parameters(), network.buffers()))[:1]:
                network.to(tensor.device)  # only this updates a LightningModule's `self.device`
        return self


class SharedBank(NetworkBank, tag="shared_bank"):
    """Networks that hold the tensors named in `frozen` in common, and begin with the modules `prefix`."""

    frozen: list[str]
    prefix: list[str]
    _has_light_heads = False

    def __init__(
        self, networks: Sequence[nn.Module], frozen: list[str], prefix: list[str], **fields: Any
    ) -> None:
        super().__init__(networks, frozen=frozen, prefix=prefix, **fields)
        self._tie()
        for network in self.trained():
            tape_only(network, prefix)
        shared = work_of(first.get_submodule(path) for first in self.trained()[:1] for path in prefix)
        own = work_of(self.trained()[:1]) - shared
        self._has_light_heads = own * len(self.trained()) < _LIGHT * shared

    @property
    def format_version(self) -> int:
        return 2

    def costs_one_network(self) -> bool:
        return self._has_light_heads or super().costs_one_network()

    def frozen_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(*owner_of(first, name)) for first in self.trained()[:1] for name in self.frozen}

    def _tie(self) -> None:
        for name, tensor in self.frozen_tensors().items():
            for network in self.trained()[1:]:
                if getattr(*(owner := owner_of(network, name))) is not tensor:
                    setattr(*owner, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)._tie()
        return self


def network_bank(networks: Sequence[nn.Module], inputs: Inputs, width: int, **location: Any) -> NetworkBank:
    """A bank that takes the networks over. Small ones run in float64, where the batch hardly matters."""
    if all(weight_count(network) <= LARGE for network in networks):
        bank = NetworkBank(networks, width, True, **location).to(inputs.tensors()[0].device)
        try:
            bank(ProjectedBatch(inputs[:2], None, None))
        except RuntimeError:
            pass  # a forward that casts to float32 itself cannot meet float64 weights
        else:
            return bank
    return NetworkBank(networks, width, False, **location)
