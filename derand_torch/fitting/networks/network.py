"""The user's network during training, and a copy to try its snapshots on."""

from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.fitting.networks.locating import Usage, check_inputs, locate, unread_entries
from derand_torch.fitting.networks.module_calls import Call
from derand_torch.fitting.networks.rescoring import Rescoring
from derand_torch.fitting.networks.sharing import Prefix, copy_sharing, find_prefix, tensors_of, untrained
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.plain import State, masks_in, plain_copy, plain_state, uncompiled_name
from derand_torch.kernels.running import LARGE, scores_of, weight_count
from derand_torch.solvers.rows import Rows

_PROBE_ROWS = 4  # of a large network


class Network:
    """Found among the `calls` of one training step, which gave the problem these `scores` and `y`.

    `frozen` names the tensors that have not changed since then. Only the copy holds them, and no snapshot.
    `masks` are the latest of its pruned weights.
    """

    def __init__(self, module: nn.Module, calls: list[Call], scores: Tensor, y: Tensor) -> None:
        call, self._entry = locate(calls, scores)
        self.width = scores.shape[1]
        self._live = module.get_submodule(call.path)
        self._copy = plain_copy(_folded(self._live))
        self.masks: State = {}
        self.frozen = untrained(self._copy)
        self._copy.float().eval().requires_grad_(False)
        self.is_large = weight_count(self._copy) > LARGE
        self.probe_rows = slice(_PROBE_ROWS if self.is_large else None)
        self.usage = Usage(call.path, self._entry, unread_entries(self.scores, call.inputs[self.probe_rows]))
        check_inputs(self.usage.inputs_of(call), y)

    def state(self, averaged: nn.Module | None = None) -> State:
        """A copy of the weights but the frozen ones: as they are now, or as an `averaged` module has them."""
        state = _state_of(self._live if averaged is None else averaged.get_submodule(self.usage.path))
        return {name: value.to("cpu", copy=True) for name, value in state.items() if name not in self.frozen}

    def note_masks(self) -> None:
        """They are gone once pruning is made permanent."""
        masks = masks_in(self._live.state_dict())
        self.masks |= {uncompiled_name(name): mask.to("cpu", torch.bool) for name, mask in masks.items()}

    def thaw(self) -> State:
        """Stop counting as frozen the tensors that have changed, and return what they were until now."""
        if not self.frozen:
            return {}
        held = tensors_of(self._copy)
        live = _state_of(self._live)
        changed = {name for name in self.frozen if not torch.equal(held[name], live[name].to(held[name]))}
        self.frozen -= changed
        return {name: held[name].detach().to("cpu", copy=True) for name in changed}

    def load(self, state: State) -> None:
        self._copy.load_state_dict(state, strict=not self.frozen)

    def with_state(self, state: State) -> nn.Module:
        """A network of its own, but for the frozen tensors."""
        self.load(state)
        return copy_sharing(self._copy, self.frozen)

    def scores(self, block: Inputs) -> Tensor:
        return scores_of(self._copy, block, self.width, self._entry, torch.float32)

    def rescoring(self, rows: Rows) -> Rescoring:
        """It holds for as long as nothing thaws."""
        prefix = Prefix([])
        if self.frozen:
            prefix = find_prefix(self._copy, self.frozen, lambda: self.scores(rows.widest()[:1]))
        return Rescoring(self._copy, prefix, self.scores, rows)


def _state_of(network: nn.Module) -> State:
    return plain_state(_folded(network).state_dict())


def _folded(network: Any) -> nn.Module:
    return network.folded() if hasattr(type(network), "folded") else network
