"""Observes what modules are called with, and what they return."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.network_bank import Entry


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
    """List the modules' calls in the order in which they end. Hooks would miss `self.forward(x)`."""
    calls: list[Call] = []
    running: list[str] = []

    def watcher(path: str, forward: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            running.append(path)
            result = forward(*args, **kwargs)
            running.pop()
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
