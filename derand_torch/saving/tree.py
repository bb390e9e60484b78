"""Nested values to JSON and named tensors, and back. Only the kinds listed here can ever be built."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import derand_torch.kernels.deterministic  # noqa: F401  (registers every part's tag)
from derand_torch.errors import DerandError
from derand_torch.kernels.network_bank import NetworkBank
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.saving import networks

KIND = "$"  # the key that marks an object as something other than a dict


def flatten(value: Any, tensors: dict[str, Tensor], place: str = "") -> Any:
    """`value` as JSON. Its tensors go into `tensors`, named after their place."""

    def entries(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {name: flatten(each, tensors, f"{place}/{name}") for name, each in mapping.items()}

    def items(sequence: Any) -> list[Any]:
        return [flatten(each, tensors, f"{place}/{index}") for index, each in enumerate(sequence)]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {KIND: "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        name = f"{len(tensors)}{place}"
        tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {KIND: "tensor", "name": name}
    if isinstance(value, list | nn.ModuleList):
        return items(value)
    if isinstance(value, tuple):
        return {KIND: "tuple", "items": items(value)}
    if isinstance(value, Mapping):
        if all(isinstance(name, str) and name != KIND for name in value):
            return entries(value)
        return {KIND: "dict", "keys": items(value), "values": items(value.values())}
    if isinstance(value, nn.Module):
        kind, fields = (
            (value.tag, value.fields()) if isinstance(value, SavedModule) else networks.describe(value)
        )
        return {KIND: kind} | entries(fields)
    raise DerandError(
        f"The {type(value).__name__} at {place or '/'} cannot be saved. "
        "Use numbers, text, tensors, lists, tuples and dicts."
    )


def unflatten(node: Any, tensors: Mapping[str, Tensor], network: nn.Module | None = None) -> Any:
    """The inverse of `flatten`. `network` is the architecture of networks that are not plain layers."""

    def build(node: Any, templates: Sequence[nn.Module]) -> Any:
        if isinstance(node, list):
            return [build(each, templates) for each in node]
        if not isinstance(node, dict):
            return node
        if (kind := node.get(KIND)) == NetworkBank.tag:
            templates = networks.templates_in(network, node["path"])
        fields = {name: build(each, templates) for name, each in node.items() if name != KIND}
        match kind:
            case None:
                return fields
            case "float":
                return float(fields["value"])
            case "tensor":
                return tensors[fields["name"]]
            case "tuple":
                return tuple(fields["items"])
            case "dict":
                return dict(zip(fields["keys"], fields["values"], strict=True))
        if kind in SavedModule.by_tag:
            return SavedModule.by_tag[kind](**fields)
        return networks.rebuild(kind, fields, list(templates))

    return build(node, networks.templates_in(network, ""))
