"""Scores the same rows with one snapshot after another, and runs the frozen prefix only the first time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from derand_torch.fitting.networks.module_calls import replaced
from derand_torch.fitting.networks.sharing import Prefix
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.prefix import Tape, copied, once, tape_only
from derand_torch.kernels.running import LARGE, blocks_of, weight_count, work_of
from derand_torch.solvers.rows import Rows

_TAPE_BYTES = 2**28


class Rescoring:
    """`score` runs `network`, with whatever weights it then has, on one block of rows.

    Where the scores depend on the prefix only through what its head is given, just that is kept: a pooled
    vector for each row, say, and not one for each token.
    """

    def __init__(
        self, network: nn.Module, prefix: Prefix, score: Callable[[Inputs], Tensor], rows: Rows
    ) -> None:
        self._network = network
        self._score = score
        self._rows = rows
        self._is_large = weight_count(network) > LARGE
        self._tapes: dict[int, Tape] = defaultdict(Tape)
        tape_only(network, prefix.paths)
        probe = rows.widest()[:1]
        self._head = prefix.head
        if self._head is not None and not self._replays(probe):
            self._head = None
        self._is_taped = bool(prefix.paths) and self._tape_bytes(probe) * len(rows) <= _TAPE_BYTES
        spared = work_of(map(network.get_submodule, prefix.paths)) if self._is_taped else 0
        self.is_costly = work_of([network]) - spared > LARGE

    def scores(self) -> Tensor:
        blocks = (block for inputs, _ in self._rows for block in blocks_of(inputs, self._is_large))
        if not self._is_taped:
            return torch.cat([self._score(block) for block in blocks])
        return torch.cat([self._played(block, self._tapes[index]) for index, block in enumerate(blocks)])

    def _played(self, block: Inputs, tape: Tape) -> Tensor:
        is_new = not tape.entries
        with tape.playing(), self._taping_the_head():
            scores = self._score(block)
        if is_new and self._head is not None:
            tape.entries[:-1] = tree_map_only(Tensor, _placeholder, tape.entries[:-1])
        return scores

    @contextmanager
    def _taping_the_head(self) -> Iterator[None]:
        if self._head is None:
            yield
            return
        head = self._network.get_submodule(self._head)
        forward = head.forward

        def taped(*args: Any, **kwargs: Any) -> Any:
            recorded_args, recorded_kwargs = once(lambda: copied((args, kwargs)))
            return forward(*recorded_args, **recorded_kwargs)

        with replaced(head, "forward", taped):
            yield

    def _replays(self, probe: Inputs) -> bool:
        """Any path around the head would carry a placeholder's NaN into the scores."""
        tape = Tape()
        return torch.equal(self._played(probe, tape), self._played(probe, tape))

    def _tape_bytes(self, probe: Inputs) -> int:
        self._played(probe, tape := Tape())
        kept = tape.entries if self._head is None else tape.entries[-1]
        return sum(leaf.nbytes for leaf in tree_leaves(kept) if isinstance(leaf, Tensor))


def _placeholder(tensor: Tensor) -> Tensor:
    """Of the same shape, but without the memory."""
    return tensor.new_full((), torch.nan).expand_as(tensor) if tensor.is_floating_point() else tensor
