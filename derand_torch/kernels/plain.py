"""Networks without what training wraps them in.

torch.compile would compile again for every copy, precision and shape. Pruning splits a weight into two
tensors, and only from some epoch on.
"""

from collections.abc import Collection, Mapping
from copy import deepcopy

from torch import Tensor, nn
from torch.nn.utils import prune

_WRAPPED = "_orig_mod"
_UNPRUNED, _MASK = "_orig", "_mask"

State = dict[str, Tensor]


def uncompiled_name(name: str) -> str:
    """The name of a module or tensor once the wrappers are gone.

    >>> uncompiled_name("net._orig_mod.0.weight")
    'net.0.weight'
    """
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def plain_copy(network: nn.Module, keep_masks: Collection[str] = ()) -> nn.Module:
    """Its pruned weights are ordinary ones with zeros, except those named in `keep_masks`."""
    network = _unwrapped(network)
    # After a training step these are part of a graph, which cannot be copied.
    pruned = [getattr(*owner_of(network, name)) for name in masks_in(network.state_dict())]
    copy = deepcopy(network, {id(weight): weight.detach().clone() for weight in pruned})
    for part in list(copy.modules()):
        for name, child in list(part.named_children()):
            if name != _WRAPPED and (inner := _unwrapped(child)) is not child:
                setattr(part, name, inner)
        if hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable"):
            del part.forward  # it would go on calling the original
    for name in masks_in(copy.state_dict()).keys() - keep_masks:
        prune.remove(*owner_of(copy, name))
    return copy


def plain_state(state: Mapping[str, Tensor]) -> State:
    """A network's state as its `plain_copy` takes it."""
    plain = {uncompiled_name(name): value for name, value in state.items()}
    for name in masks_in(plain):
        plain[name] = plain.pop(name + _UNPRUNED) * plain.pop(name + _MASK)
    return plain


def masks_in(state: Mapping[str, Tensor]) -> State:
    """The mask of each pruned weight, by the weight's name."""
    names = (name.removesuffix(_MASK) for name in state if name.endswith(_MASK))
    return {name: state[name + _MASK] for name in names if name + _UNPRUNED in state}


def owner_of(network: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a tensor, and its attribute there."""
    path, _, attribute = name.rpartition(".")
    return network.get_submodule(path), attribute


def _unwrapped(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(_WRAPPED, module)
