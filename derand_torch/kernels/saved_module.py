"""The base class of every module that a saved model is made of."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from derand_torch.kernels.devices import has_float64


class SavedModule(nn.Module):
    """A module that is rebuilt by passing its `fields` back to its constructor.

    A subclass's `tag` and field names are written to disk, so they are part of the saved format.
    """

    by_tag: ClassVar[dict[str, type["SavedModule"]]] = {}
    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag:
            cls.tag = tag
            SavedModule.by_tag[tag] = cls

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        self._field_names = tuple(fields)
        for name, value in fields.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.detach())
            else:
                setattr(self, name, value)
        self.eval()

    @property
    def format_version(self) -> int:
        """The oldest format that has this module's tag and fields."""
        return 1

    @property
    def needs_float64(self) -> bool:
        return True

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._field_names}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.fields() | changes)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: dropout or batch statistics would make answers vary."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)`, but not `.half()` or `.float()`, which would change decisions.

        Exact arithmetic stays where it is if the device has no float64.
        """

        def keep_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        if not self.needs_float64 or has_float64(fn(torch.empty(0)).device):
            return super()._apply(keep_dtype, recurse)
        for child in self.children():
            if isinstance(child, SavedModule):
                child._apply(fn)
        return self
