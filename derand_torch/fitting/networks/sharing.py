"""Finds what networks that differ only in some weights have in common: their frozen part, and its prefix."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from derand_torch.fitting.networks.module_calls import replaced, same_values
from derand_torch.kernels.running import work_of

_WORTHWHILE = 0.1  # the share of the work from which a prefix is worth replaying


class Prefix(NamedTuple):
    """The frozen modules that run before any other weight is used, and the module that then takes over."""

    paths: list[str]
    head: str | None = None


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that its state holds."""
    saved = network.state_dict().keys()
    named = chain(
        network.named_parameters(remove_duplicate=False), network.named_buffers(remove_duplicate=False)
    )
    return {name: tensor for name, tensor in named if name in saved}


def untrained(network: nn.Module) -> set[str]:
    """If any parameter is frozen, the names of those that are, and of the buffers."""
    if all(parameter.requires_grad for parameter in network.parameters()):
        return set()
    return {name for name, tensor in tensors_of(network).items() if not tensor.requires_grad}


def frozen_in_all(networks: Sequence[nn.Module]) -> set[str]:
    """The names of the untrained tensors in which the networks agree, if any are parameters."""
    if len(networks) < 2 or len({repr(network) for network in networks}) > 1:
        return set()
    first, *others = map(tensors_of, networks)
    names = set.intersection(*map(untrained, networks))
    names = {name for name in names if all(same_values(first[name], other[name]) for other in others)}
    return names if any(isinstance(first[name], nn.Parameter) for name in names) else set()


def copy_sharing(network: nn.Module, frozen: Collection[str]) -> nn.Module:
    """A copy that holds the `frozen` tensors, and the modules with no others, in common with `network`."""
    tensors = tensors_of(network)
    shared: list[Any] = [tensors[name] for name in frozen]
    shared += map(network.get_submodule, _frozen_modules(tensors, frozen))
    return deepcopy(network, {id(each): each for each in shared})


def find_prefix(network: nn.Module, frozen: Collection[str], run: Callable[[], Any]) -> Prefix:
    """Watches one `run` of the network. Whatever ends before it uses another tensor is the same for all."""
    tensors = tensors_of(network)
    use = _FirstUse([tensor for name, tensor in tensors.items() if name not in frozen])
    early: list[str] = []  # in the order in which they end
    late: list[str] = []
    heads: list[tuple[str, int]] = []  # each with the number of early calls before it began

    def watcher(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            began_early = not use.happened
            before = len(early)
            result = forward(*args, **kwargs)
            (late if use.happened else early).append(path)
            if began_early and use.happened:
                heads.append((path, before))
            return result

        return watched

    with ExitStack() as stack, use:
        for path, part in network.named_modules():
            stack.enter_context(replaced(part, "forward", watcher(path, part.forward)))
        run()
    whole = _frozen_modules(tensors, frozen).intersection(early).difference(late)
    paths = sorted(path for path in whole if whole.isdisjoint(_ancestors(path)))
    if not paths or work_of(map(network.get_submodule, paths)) < _WORTHWHILE * work_of([network]):
        return Prefix([])
    end = max(index for index, path in enumerate(early) if path in paths)
    calls = Counter(early + late)
    after = [path for path, before in heads if before > end and calls[path] == 1]
    return Prefix(paths, after[-1] if after else None)


class _FirstUse(TorchFunctionMode):
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._watched = set(map(id, tensors))
        self.happened = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tells_values = not isinstance(result, torch.dtype | torch.device | torch.Size)
        if tells_values:
            self.happened |= not self._watched.isdisjoint(map(id, tree_leaves((args, kwargs))))
        return result


def _frozen_modules(names: Iterable[str], frozen: Collection[str]) -> set[str]:
    """The paths of the inner modules that hold frozen tensors, and no others."""
    holding = {path for name in frozen for path in _ancestors(name)}
    return holding - {path for name in names if name not in frozen for path in _ancestors(name)}


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]
