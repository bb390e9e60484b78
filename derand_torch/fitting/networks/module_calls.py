"""Observes what modules are called with, and what they return."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.running import Entry


class Call(NamedTuple):
    path: str
    depth: int
    inputs: Inputs
    # Each tensor of the result, with its node in the graph before any later change in place.
    results: dict[Entry, tuple[Tensor, Any]]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute or method of one object."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)


@contextmanager
def watching(modules: Mapping[str, nn.Module]) -> Iterator[list[Call]]:
    """List the modules' calls in the order in which they end. Hooks would miss `self.forward(x)`.

    An inner call is listed only if it is handed the outermost one's tensors. The rest would hold on to every
    activation.
    """
    calls: list[Call] = []
    running: list[set[int]] = []  # the tensors that each call was given

    def watcher(path: str, forward: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            running.append({id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)})
            result = forward(*args, **kwargs)
            given = running.pop()
            if not running or given <= running[0]:
                results = {at: (v, v.grad_fn) for at, v in entries(result) if isinstance(v, Tensor)}
                calls.append(Call(path, len(running), Inputs(args, kwargs), results))
            return result

        return watched

    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(replaced(module, "forward", watcher(path, module.forward)))
        yield calls


def entries(result: Any) -> Iterable[tuple[Entry, Any]]:
    if isinstance(result, Mapping):
        return result.items()
    return enumerate(result) if isinstance(result, tuple | list) else [(None, result)]


def same_values(one: Tensor, other: Tensor) -> bool:
    return one.numel() == other.numel() and torch.allclose(
        one.reshape(other.shape).to(other), other, rtol=0, atol=0, equal_nan=True
    )
