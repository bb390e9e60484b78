"""Runs the frozen modules that networks begin with once, and replays their results to the other networks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# Not on the modules, which several threads may be calling at once.
_playing: ContextVar["Tape | None"] = ContextVar("playing", default=None)


class Tape:
    """What the prefix gave one block of rows, in the order of its calls."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._position = 0

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Around one network's call. The first records, and the others replay."""
        self._position = 0
        earlier = _playing.set(self)
        try:
            yield
        finally:
            _playing.reset(earlier)


def once(compute: Callable[[], Any]) -> Any:
    """The next entry of the tape that is playing, if one is. It is a copy, which may be changed in place."""
    if (tape := _playing.get()) is None:
        return compute()
    if tape._position == len(tape.entries):
        outer = _playing.set(None)  # what it calls in turn is not replayed, so not recorded either
        try:
            tape.entries.append(compute())
        finally:
            _playing.reset(outer)
    tape._position += 1
    return copied(tape.entries[tape._position - 1])


def copied(nested: Any) -> Any:
    return nested.clone() if isinstance(nested, Tensor) else tree_map_only(Tensor, Tensor.clone, nested)


class _Taped:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return once(lambda: self.forward(*args, **kwargs))


class _TapedStart(_Taped):
    """A `Sequential` whose first layers make one entry, so that nothing between them is kept or copied."""

    def __init__(self, layers: nn.Sequential, count: int) -> None:
        super().__init__(layers.forward)
        self.start = list(layers)[:count]
        self.rest = list(layers)[count:]

    def __call__(self, input: Any) -> Any:  # named as Sequential's is
        return _through(self.rest, once(lambda: _through(self.start, input)))


def _through(layers: Iterable[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def tape_only(network: nn.Module, prefix: Iterable[str]) -> None:
    """From now on the modules at the paths `prefix`, and no others, go through the tape."""
    taped = {network.get_submodule(path) for path in prefix}
    for part in network.modules():
        if isinstance(vars(part).get("forward"), _Taped):
            vars(part)["forward"] = vars(part)["forward"].forward
        if part in taped:
            vars(part)["forward"] = _Taped(part.forward)
        elif type(part) is nn.Sequential:
            start = list(takewhile(lambda layer: layer in taped or _has_no_weights(layer), part))
            if not taped.isdisjoint(start):
                vars(part)["forward"] = _TapedStart(part, len(start))


def _has_no_weights(layer: nn.Module) -> bool:
    """Only torch's own layers are known not to borrow any."""
    return not layer.state_dict() and all(type(p).__module__.startswith("torch.nn.") for p in layer.modules())
