"""Networks as data. Plain layers are described in full; of any other network only the weights are."""

from typing import Any

from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.kernels.network_bank import NetworkBank
from derand_torch.kernels.plain import masks_in, plain_copy, uncompiled_name


def describe(network: nn.Module) -> tuple[str, dict[str, Any]]:
    """A network's kind, and the fields from which `rebuild` makes it again."""
    if not all(map(_is_plain, network.modules())):
        state = dict(network.state_dict())
        return "own_network", {"name": type(network).__name__, "layers": _layers(network), "state": state}
    if isinstance(network, nn.Linear):
        return "linear", {"weight": network.weight, "bias": network.bias}
    return ("sequential", {"layers": list(network)}) if isinstance(network, nn.Sequential) else ("relu", {})


def rebuild(kind: str, fields: dict[str, Any], templates: list[nn.Module]) -> nn.Module:
    if kind == "own_network":
        return _own(templates, **fields)
    if kind == "linear":
        return _linear(**fields)
    return nn.Sequential(*fields["layers"]) if kind == "sequential" else {"relu": nn.ReLU}[kind]()


def templates_in(network: nn.Module | None, path: str) -> list[nn.Module]:
    """The user may pass the module that holds the network at `path`, or the network itself."""
    if network is None:
        return []
    if not isinstance(network, nn.Module):
        raise DerandError(f"network must be an instance of your module, such as Net(), not {network!r}.")
    parts = network.named_modules(remove_duplicate=False)
    return [part for name, part in parts if uncompiled_name(name) == uncompiled_name(path)] + [network]


def needs_own_code(model: nn.Module) -> bool:
    """Whether it will load only with `network=`."""
    banks = [part for part in model.modules() if isinstance(part, NetworkBank)]
    return not all(_is_plain(part) for bank in banks for each in bank.trained() for part in each.modules())


def _is_plain(layer: nn.Module) -> bool:
    hooked = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) in (nn.Linear, nn.ReLU, nn.Sequential) and not hooked


def _layers(network: nn.Module) -> dict[str, str]:
    """Where torch's own layers sit. Weights alone would not tell a ReLU from a Tanh."""
    return {
        name: type(part).__name__
        for name, part in network.named_modules()
        if type(part).__module__.startswith("torch.nn.")
    }


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def _own(templates: list[nn.Module], name: str, layers: dict[str, str], state: dict[str, Any]) -> nn.Module:
    if not templates:
        raise DerandError(
            f"This model is built on your own {name}, whose code is not saved. "
            "Load it in Python, and pass an instance of it: dr.load(path, network=...)."
        )
    state = {uncompiled_name(key): value for key, value in state.items()}
    for template in templates:
        found = {uncompiled_name(place): kind for place, kind in _layers(template).items()}
        if all(found.get(uncompiled_name(place), kind) == kind for place, kind in layers.items()):
            network = plain_copy(template, keep_masks=masks_in(state)).cpu()
            try:
                network.load_state_dict(state, assign=True)
            except RuntimeError:
                continue
            return network
    raise DerandError(
        f"The layers of the given {type(templates[-1]).__name__} do not match those of the saved {name}. "
        "Build the network with the arguments that it was trained with."
    )
