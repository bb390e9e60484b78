"""Turns a user's networks into members."""

import warnings
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandWarning
from derand_torch.fitting.networks.layouts import layout_of
from derand_torch.fitting.networks.locating import Usage, leads_with_dict
from derand_torch.fitting.networks.sharing import find_prefix
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.linear_bank import Zero
from derand_torch.kernels.members import Members, are_linear
from derand_torch.kernels.network_bank import NetworkBank, SharedBank, network_bank
from derand_torch.kernels.output import Output
from derand_torch.kernels.running import scores_of
from derand_torch.solvers.rows import Rows


def members_of(
    networks: Sequence[nn.Module],
    frozen: Collection[str],
    usage: Usage,
    output: Output,
    rows: Rows,
    source: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Members:
    """The members take the networks over, which have the tensors named `frozen` in common."""
    inputs = rows.widest()
    networks = [network.to(rows.labels.y.device) for network in networks]
    if are_linear(networks):
        return Members.of(networks, output, inputs, source, offsets)
    latest = [network for network in networks if not isinstance(network, Zero)][-1].eval()
    location = {"path": usage.path, "entry": usage.entry}
    bank: NetworkBank

    def scores(block: Inputs, dtype: torch.dtype = torch.float32) -> Tensor:
        return scores_of(latest, block, output.width, usage.entry, dtype)

    if frozen:
        prefix = find_prefix(latest.float(), frozen, lambda: scores(inputs[:1])).paths
        bank = SharedBank(networks, sorted(frozen), prefix, width=output.width, float64=False, **location)
    else:
        bank = network_bank(networks, inputs, output.width, **location)
    ignored = () if leads_with_dict(inputs) and not inputs.kwargs else usage.unread
    layout = layout_of(latest, partial(scores, dtype=bank.dtype), inputs, ignored)
    if _lengths_vary(rows) and not (layout and layout.paddings):
        warnings.warn(
            "The tokens come in several lengths, and the network's scores change with their padding, so a "
            "text's decision depends on its batch. Mask the padding in forward(), or pad to one length.",
            DerandWarning,
            stacklevel=2,
        )
    return Members.of(networks, output, inputs, source, offsets, bank, layout)


def _lengths_vary(rows: Rows) -> bool:
    tokens = ([each for each in inputs.tensors() if not each.is_floating_point()] for inputs in rows.blocks)
    return len({tuple(each.shape[1:] for each in block) for block in tokens}) > 1
