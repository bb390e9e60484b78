"""Networks without torch.compile, which would compile again for every copy, precision and shape."""

from copy import deepcopy

from torch import nn

_WRAPPED = "_orig_mod"


def uncompiled_name(name: str) -> str:
    """The name of a module or tensor once the wrappers are gone.

    >>> uncompiled_name("net._orig_mod.0.weight")
    'net.0.weight'
    """
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def uncompiled_copy(network: nn.Module) -> nn.Module:
    copy = deepcopy(_unwrapped(network))
    for part in list(copy.modules()):
        for name, child in list(part.named_children()):
            if name != _WRAPPED and (inner := _unwrapped(child)) is not child:
                setattr(part, name, inner)
        if hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable"):
            del part.forward  # it would go on calling the original
    return copy


def _unwrapped(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(_WRAPPED, module)
