"""Calls a user's network on a batch."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.precision import full_precision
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


def work_of(modules: Iterable[nn.Module]) -> int:
    """The weights that every row is multiplied by, which an embedding's are not."""
    parts = {part for module in modules for part in module.modules() if not isinstance(part, nn.Embedding)}
    return sum(parameter.numel() for part in parts for parameter in part.parameters(recurse=False))


def blocks_of(inputs: Inputs, is_large: bool) -> Iterator[Inputs]:
    """As many rows at a time as a network should be called on."""
    if torch.compiler.is_exporting():
        return iter([inputs])
    tensors = inputs.tensors()
    token = _TOKEN if is_large else 1
    per_row = sum(each.shape[1:].numel() * (1 if each.is_floating_point() else token) for each in tensors)
    numbers = _BLOCK * (1 if tensors[0].is_cpu else _DEVICE_FACTOR)
    most = min(4096, max(1, numbers // max(1, per_row)))
    if (rows := len(tensors[0])) <= most:
        return iter([inputs])
    evenly = math.ceil(rows / math.ceil(rows / most))  # a call on a few last rows costs as much as many do
    return (inputs[block] for block in inputs.blocks(evenly))


def scores_of(network: nn.Module, block: Inputs, width: int, entry: Entry, dtype: torch.dtype) -> Tensor:
    """A network's scores `[rows, width]` for float32 inputs, on their device. It runs on its own."""
    return _scores_of_each([network], block, width, entry, dtype)[0]


def scores_of_all(
    networks: Sequence[nn.Module], block: Inputs, width: int, entry: Entry, dtype: torch.dtype
) -> Tensor:
    """Float64 `[rows, networks, width]`. What the networks have taped runs once."""
    return torch.stack([own.double() for own in _scores_of_each(networks, block, width, entry, dtype)], dim=1)


def _scores_of_each(
    networks: Sequence[nn.Module], block: Inputs, width: int, entry: Entry, dtype: torch.dtype
) -> list[Tensor]:
    home = block.tensors()[0]
    weights = (each for network in networks for each in chain(network.parameters(), network.buffers()))
    device = next(weights, home).device

    def own_copy(x: Tensor) -> Tensor:
        """A network may change its inputs in place, and they are still to be hashed."""
        return x.float().to(device, dtype, copy=True) if x.is_floating_point() else x.to(device, copy=True)

    for_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    narrowing = _Narrowing() if for_onnx and dtype == torch.float64 else nullcontext()
    tape = Tape()
    scores = []
    with torch.no_grad(), full_precision(device):
        for network in networks:
            given = block.map(own_copy)
            with narrowing, tape.playing() if len(networks) > 1 else nullcontext():
                result = network(*given.args, **given.kwargs)
            scores.append(result if isinstance(result, Tensor) else result[entry])
    return [own.reshape(-1, width).to(home.device) for own in scores]


class _Narrowing(TorchFunctionMode):
    """Computes in float32 the few functions that ONNX Runtime does not have in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _ONNX_LACKS_FLOAT64.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        args, kwargs = _cast((args, kwargs or {}), torch.float32)
        return _cast(func(*args, **kwargs), torch.float64)


def _cast(nested: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, nested)
