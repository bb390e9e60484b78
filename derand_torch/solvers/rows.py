"""Rows held in memory, on which members are measured and strategies are fitted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

_BATCH = 2**16
_EVENTS = 2**20  # counted at once, which keeps a large pool's temporaries small

Batch = tuple[Inputs, Labels]


@dataclass(frozen=True)
class Rows:
    """`blocks` are consecutive runs of rows. There are several where rows differ in shape, as tokens do.

    Rows that are a sample have weights that make up for the rest.
    """

    blocks: list[Inputs]
    labels: Labels
    is_sample: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Batch]:
        start = 0
        for inputs in self.blocks:
            labels = self.labels[start : start + inputs.rows]
            yield from ((inputs[rows], labels[rows]) for rows in inputs.blocks(_BATCH))
            start += inputs.rows

    def each(self, fn: Callable[[Inputs, Labels], Tensor]) -> Tensor:
        return torch.cat([fn(*batch) for batch in self])

    def thinned(self, most: int) -> "Rows":
        """At most about `most` evenly spaced rows."""
        if len(self) <= most:
            return self
        stride = -(-len(self) // most)
        batches = [(inputs[::stride], labels[::stride]) for inputs, labels in self]
        return Rows([inputs for inputs, _ in batches], Labels.join([labels for _, labels in batches]), True)

    def features(self, width: int) -> Tensor:
        """The inputs as one finite matrix `[rows, width]`."""
        return self.each(lambda inputs, _: inputs.features(width)).nan_to_num(0, 0, 0)

    def widest(self) -> Inputs:
        return max(self.blocks, key=lambda inputs: inputs[:1].features().shape[1])

    def decisions(self, model: Deterministic) -> Tensor:
        return self.each(lambda inputs, labels: model.decisions(inputs, labels.key))

    def scored(self, members: Members) -> "Rows":
        """With the scores that the members share, so that their scorer need not run again."""
        return replace(self, blocks=[members.scored(inputs) for inputs in self.blocks])

    def knowing(self, scores: dict[str, Tensor]) -> "Rows":
        """With these `scores` of networks, by name, as `Inputs.known`."""
        sizes = [inputs.rows for inputs in self.blocks]
        parts = {name: own.split(sizes) for name, own in scores.items()}
        blocks = [
            replace(inputs, known={name: own[index] for name, own in parts.items()})
            for index, inputs in enumerate(self.blocks)
        ]
        return replace(self, blocks=blocks)

    def identities(self, members: Members) -> "Rows":
        """As the members hash and project them."""
        if members.layout is None:
            return self
        return replace(self, blocks=[members.identity(inputs) for inputs in self.blocks])


def count_members(members: Members, compiled: CompiledProblem, batches: Iterable[Batch]) -> Tensor:
    """Each member's table of counts over `batches`: `[members, cells, events + 1]`, on the CPU."""
    total = torch.zeros(len(members), compiled.cells.count, compiled.events + 1, dtype=torch.float64)
    total = total.to(members.source.device)
    size = max(1024, _EVENTS // (len(members) * compiled.events))
    for inputs, labels in batches:
        for rows in inputs.blocks(size):
            total += compiled.table(members(members.project(inputs[rows])), labels[rows])
    return total.cpu()


def count_model(model: Deterministic, compiled: CompiledProblem, rows: Rows) -> Tensor:
    """A deterministic model's table of counts: `[cells, events + 1]`, on the CPU."""
    tables = (
        compiled.table(model.decisions(inputs, labels.key)[:, None], labels)[0] for inputs, labels in rows
    )
    return torch.stack(list(tables)).sum(0).cpu()
