"""The arguments of a model's call, treated as a batch of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Numbers per chunk: on a CPU the temporaries should stay in cache, elsewhere only in memory.
_CPU_CHUNK = 2**18
_DEVICE_CHUNK = 2**26


def chunks(x: Tensor) -> Sequence[Tensor]:
    """Split `[rows, width]` into blocks of rows."""
    size = _CPU_CHUNK if x.is_cpu else _DEVICE_CHUNK
    return x.split(max(1, size // max(1, x.shape[1])))


def product(x: Tensor, weight: Tensor, prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """`(prepare(x) @ weight).T` in float64, a chunk at a time, or at once in an exported graph."""
    if torch.compiler.is_exporting():
        # Older ONNX Runtimes fuse a transposed input into an operator that has no float64 kernel.
        return (prepare(x).double() @ weight).T
    weight = weight.T.contiguous()
    blocks = chunks(x.detach())
    result = weight.new_empty(len(weight), len(x))
    # One buffer serves every chunk: fresh memory costs more than the arithmetic does.
    wide = weight.new_empty(len(blocks[0]), weight.shape[1])
    for block, part in zip(blocks, result.split(max(1, len(wide)), dim=1), strict=True):
        torch.mm(weight, wide[: len(block)].copy_(prepare(block)).T, out=part)
    return result


def as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.ndim == 1 else x.flatten(1)


def _map(fn: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """Apply `fn` across the matching per-row tensors of equally nested structures."""
    if isinstance(first, Tensor) and first.ndim:
        return fn(first, *rest)
    if isinstance(first, tuple | list):
        items = [_map(fn, *same) for same in zip(first, *rest, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    if isinstance(first, Mapping):
        return {name: _map(fn, first[name], *(other[name] for other in rest)) for name in sorted(first)}
    return first


@dataclass(frozen=True)
class Inputs:
    """Positional and keyword arguments whose tensors, however nested, have one entry per row.

    `scores` is what the members' shared scorer gives these rows, where that is known. `known` has the
    scores of costly networks that have seen these rows already, by name. Neither is ever hashed.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    scores: Tensor | None = None
    known: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def join(batches: Sequence["Inputs"]) -> "Inputs":
        if len(batches) == 1:
            return batches[0]
        parts = ((one.args, one.kwargs, one.scores, one.known) for one in batches)
        return Inputs(*_map(lambda *same: torch.cat(same), *parts))

    def map(self, fn: Callable[[Tensor], Any]) -> "Inputs":
        """Apply `fn` to the tensors of the arguments."""
        args, kwargs = _map(fn, (self.args, self.kwargs))
        return Inputs(args, kwargs, self.scores, self.known)

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for arguments in (self.args, self.kwargs):
            _map(found.append, arguments)
        return found

    @property
    def rows(self) -> int:
        return self.tensors()[0].shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "Inputs":
        return self._of_rows(lambda tensor: tensor[rows])

    def select(self, rows: Tensor) -> "Inputs":
        """As `self[rows]` for indices, but faster."""
        return self._of_rows(lambda tensor: tensor.index_select(0, rows))

    def blocks(self, rows: int) -> Iterator[slice]:
        return (slice(start, start + rows) for start in range(0, max(1, self.rows), rows))

    def features(self, width: int | None = None) -> Tensor:
        """All numbers of each row, as float32 `[rows, width]`; sequences are cut or padded to fit."""
        parts = [as_matrix(tensor).float() for tensor in self.tensors()]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if width is None or width == x.shape[1]:
            return x
        return torch.nn.functional.pad(x, (0, width - x.shape[1]))

    def _of_rows(self, pick: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*_map(pick, (self.args, self.kwargs, self.scores, self.known)))
