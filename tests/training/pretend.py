"""A pretend accelerator. It is no GPU: its tensors lie in main memory, and are only said to be elsewhere.

It shows what is left on the wrong device, and nothing about a real one's arithmetic or speed.
"""

import torch
from helpers import trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "backward", "expand_as", "view_as"}


class Pretend(TorchFunctionMode):
    """Like CUDA, whose sums come in any order or are refused. Without `float64`, like Apple's MPS."""

    def __init__(self, float64):
        super().__init__()
        self.float64 = float64
        self.device = torch.device("ipu" if float64 else "mps", 0)
        self.random = torch.Generator().manual_seed(0)

    def trainer(self, *callbacks, **settings):
        strategy = SingleDeviceStrategy(self.device, accelerator=_Anywhere())
        return trainer(*callbacks, strategy=strategy, accelerator="auto", **settings)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], "cpu")
        if name == "_parse_to":
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_away = any(map(_is_away, tensors))
        if is_away:
            args = self._checked(name, args, kwargs, tensors)
        if kwargs.get("device") is not None:
            is_away = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = "cpu" if is_away else kwargs["device"]
        result = func(*args, **kwargs)
        if is_away and name != "copy_":
            for leaf in tree_leaves(result):
                self._place(leaf)
        return result

    def _checked(self, name, args, kwargs, tensors):
        if name == "__setitem__" and isinstance(args[1], int | slice):
            return args  # a copy
        if name in ("__getitem__", "__setitem__") and _is_away(args[0]):
            tensors = [args[0], *(each for each in args[2:] if isinstance(each, Tensor))]  # any indices do
        if name not in _MAY_MIX and any(each.ndim and not _is_away(each) for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        if name in ("numpy", "__array__"):
            raise TypeError("Copy the tensor to the CPU first")
        if name == "bincount" and len(tensors) > 1:
            raise RuntimeError("bincount with weights has no deterministic implementation")
        if name == "index_add_":
            order = torch.randperm(len(args[2]), generator=self.random)
            return *args[:2], args[2][order], args[3].index_select(args[1], order)
        return args

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if not _is_away(tensor):
            return value
        pretended = {"device": self.device, "is_cpu": False}
        return pretended.get(getter.__self__.__name__, self._place(value))

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            is_away = _is_away(args[0])
        else:
            is_away = _is_away(tensor) if device is None else device.type == self.device.type
        result = tensor.to(dtype or tensor.dtype, copy=copy or is_away != _is_away(tensor))
        return self._place(result) if is_away else result

    def _place(self, value):
        if isinstance(value, Tensor):
            if value.dtype == torch.float64 and not self.float64:
                raise TypeError("This device has no float64")
            value.untyped_storage().is_away = True
        return value


def _is_away(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_away")


class _Anywhere(CPUAccelerator):
    def setup_device(self, device):
        pass
