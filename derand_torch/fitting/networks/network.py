"""The user's network during training, and a copy to try its snapshots on."""

from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.fitting.networks.locating import Usage, check_inputs, locate, unread_entries
from derand_torch.fitting.networks.module_calls import Call
from derand_torch.fitting.networks.rescoring import Rescoring
from derand_torch.fitting.networks.sharing import Prefix, copy_sharing, find_prefix, tensors_of, untrained
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.running import LARGE, scores_of, weight_count
from derand_torch.kernels.plain import plain_copy, uncompiled_name
from derand_torch.solvers.rows import Rows

State = dict[str, Tensor]

_PROBE_ROWS = 4  # of a large network


class Network:
    """Found among the `calls` of one training step, which gave the problem these `scores` and `y`.

    `frozen` names the tensors that have not changed since then. Only the copy holds them, and no snapshot.
    """

    def __init__(self, module: nn.Module, calls: list[Call], scores: Tensor, y: Tensor) -> None:
        call, self._entry = locate(calls, scores)
        self.width = scores.shape[1]
        self._live = module.get_submodule(call.path)
        self._copy = plain_copy(self._plain())
        self.frozen = untrained(self._copy)
        self._copy.float().eval().requires_grad_(False)
        self.is_large = weight_count(self._copy) > LARGE
        self.probe_rows = slice(_PROBE_ROWS if self.is_large else None)
        self.usage = Usage(call.path, self._entry, unread_entries(self.scores, call.inputs[self.probe_rows]))
        check_inputs(self.usage.inputs_of(call), y)

    def state(self) -> State:
        """A copy of the weights as they are now, but for the frozen ones."""
        state = self._live_state()
        return {name: value.to("cpu", copy=True) for name, value in state.items() if name not in self.frozen}

    def thaw(self) -> State:
        """Stop counting as frozen the tensors that have changed, and return what they were until now."""
        if not self.frozen:
            return {}
        held = tensors_of(self._copy)
        live = self._live_state()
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

    def _live_state(self) -> State:
        return {uncompiled_name(name): value for name, value in self._plain().state_dict().items()}

    def _plain(self) -> nn.Module:
        live: Any = self._live
        return live.folded() if hasattr(type(live), "folded") else live
