"""Calls a user's network on a batch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.prefix import Tape

LARGE = 2**22  # weights, beyond which a network is too costly to copy or run at will

_BLOCK = 2**18  # input numbers per call of a network, which bounds its activations
_TOKEN = 64  # the numbers that an integer counts for in a large network, which embeds it
_DEVICE_FACTOR = 8
_ONNX_LACKS_FLOAT64 = re.compile(
    r"(special_)?(gelu|erfc?|[cs]?elu|softplus|softsign|mish|hard(swish|sigmoid)|conv(_transpose)?\dd"
    r"|(adaptive_)?avg_pool\dd|(group|instance)_norm|interpolate|lstm|gru|rnn_(tanh|relu))"
)

Entry = int | str | None


def weight_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def blocks_of(inputs: Inputs, is_large: bool) -> Iterator[Inputs]:
    """As many rows at a time as a network should be called on."""
    if torch.compiler.is_exporting():
        return iter([inputs])
    tensors = inputs.tensors()
    token = _TOKEN if is_large else 1
    per_row = sum(each.shape[1:].numel() * (1 if each.is_floating_point() else token) for each in tensors)
    numbers = _BLOCK * (1 if tensors[0].is_cpu else _DEVICE_FACTOR)
    return (inputs[rows] for rows in inputs.blocks(min(4096, max(1, numbers // max(1, per_row)))))


def scores_of(network: nn.Module, block: Inputs, width: int, entry: Entry, dtype: torch.dtype) -> Tensor:
    """A network's scores `[rows, width]` for float32 inputs, on their device. It runs on its own."""
    home = block.tensors()[0]
    device = next(chain(network.parameters(), network.buffers()), home).device
    block = block.map(lambda x: x.float().to(device, dtype) if x.is_floating_point() else x.to(device))
    for_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    with torch.no_grad(), _Narrowing() if for_onnx and dtype == torch.float64 else nullcontext():
        result = network(*block.args, **block.kwargs)
    scores = result if isinstance(result, Tensor) else result[entry]
    return scores.reshape(-1, width).to(home.device)


def scores_of_all(
    networks: Sequence[nn.Module], block: Inputs, width: int, entry: Entry, dtype: torch.dtype
) -> Tensor:
    """Float64 `[rows, networks, width]`. What the networks have taped runs once."""
    tape = Tape()
    scores = []
    for network in networks:
        with tape.playing():
            scores.append(scores_of(network, block, width, entry, dtype).double())
    return torch.stack(scores, dim=1)


class _Narrowing(TorchFunctionMode):
    """Computes in float32 the few functions that ONNX Runtime does not have in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _ONNX_LACKS_FLOAT64.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        args, kwargs = _cast((args, kwargs or {}), torch.float32)
        return _cast(func(*args, **kwargs), torch.float64)


def _cast(nested: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, nested)
