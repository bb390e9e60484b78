"""Rows held in memory, on which members are measured and strategies are fitted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

_BATCH = 2**16
_EVENTS = 2**20  # counted at once, which keeps a large pool's temporaries small

Batch = tuple[Inputs, Labels]


@dataclass(frozen=True)
class Rows:
    """The model's inputs, and what else is known of each row. Subsets and roles are further `Rows`.

    `blocks` are consecutive runs of rows. There are several where rows differ in shape, as tokens do.
    Rows that are a sample have weights that make up for the rest, even if they `came_unweighted`.
    """

    blocks: list[Inputs]
    labels: Labels
    is_sample: bool = False
    came_unweighted: bool = False

    @staticmethod
    def of(x: Tensor, labels: Labels) -> "Rows":
        return Rows([Inputs((x,))], labels)

    @property
    def x(self) -> Tensor:
        """The features `[rows, features]`, for rows that are a table."""
        ((x,),) = (inputs.args for inputs in self.blocks)
        return x

    @property
    def has_users_weights(self) -> bool:
        return self.labels.weight is not None and not self.came_unweighted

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

    def fingerprints(self, members: Members) -> Tensor:
        return self.each(lambda inputs, _: fingerprint(members.identity(inputs).tensors()))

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


def count(
    decide: Callable[[Inputs, Labels], Tensor],
    models: int,
    compiled: CompiledProblem,
    batches: Iterable[Batch],
) -> Tensor:
    """The tables of counts `[models, cells, events + 1]` for decisions `[rows, models, ...]`, on the CPU."""
    size = max(1024, _EVENTS // (models * compiled.events))
    blocks = ((inputs[rows], labels[rows]) for inputs, labels in batches for rows in inputs.blocks(size))
    tables = (compiled.table(decide(inputs, labels), labels).cpu() for inputs, labels in blocks)
    return sum(tables, torch.zeros(models, compiled.cells.count, compiled.events + 1, dtype=torch.float64))


def count_members(members: Members, compiled: CompiledProblem, batches: Iterable[Batch]) -> Tensor:
    return count(lambda inputs, _: members(members.project(inputs)), len(members), compiled, batches)


def count_model(model: Deterministic, compiled: CompiledProblem, rows: Rows) -> Tensor:
    return count(lambda inputs, labels: model.decisions(inputs, labels.key)[:, None], 1, compiled, rows)[0]


def count_decisions(decisions: Tensor, compiled: CompiledProblem, labels: Labels) -> Tensor:
    return count(lambda made, _: made.args[0][:, None], 1, compiled, Rows.of(decisions, labels))[0]
