"""Nested values to JSON and named tensors, and back. Only the kinds listed here can ever be built."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import derand_torch.retraining.anchored  # noqa: F401  (registers every part's tag)
from derand_torch.errors import DerandError
from derand_torch.kernels.network_bank import NetworkBank, SharedBank
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.saving import networks

KIND = "$"  # the key that marks an object as something other than a dict


Names = dict[tuple[Any, ...], str]  # of the tensors that are stored already, by their memory


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def flatten(value: Any, tensors: dict[str, Tensor], place: str = "", stored: Names | None = None) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, named after their place.

    Given `stored`, and within a bank whose networks share weights, a tensor that recurs goes in only once.
    """
    if isinstance(value, SharedBank) and stored is None:
        stored = {}

    def entries(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {name: flatten(each, tensors, f"{place}/{name}", stored) for name, each in mapping.items()}

    def items(sequence: Any) -> list[Any]:
        return [flatten(each, tensors, f"{place}/{index}", stored) for index, each in enumerate(sequence)]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {KIND: "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        name = f"{len(tensors)}{place}"
        if stored is not None and (first := stored.setdefault(memory_of(value), name)) != name:
            return {KIND: "tensor", "name": first}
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
        if (kind := node.get(KIND)) in (NetworkBank.tag, SharedBank.tag):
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
