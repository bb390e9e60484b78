"""An ensemble's members. Each is a network plus an offset to its scores, so many can share one network."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.layout import Layout
from derand_torch.kernels.linear_bank import Bank, LinearBank, Zero, linear_bank
from derand_torch.kernels.network_bank import NetworkBank, network_bank
from derand_torch.kernels.output import Output
from derand_torch.kernels.projection import Grid, ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.kernels.screening import is_worth_screening, screen


class Members(SavedModule, tag="members"):
    """Member j scores with network `source[j]` of the bank, and adds `offsets[j]`.

    `reads` lists the entries that the networks read where their input is a dict. The others, such as a
    batch's labels, are ignored and never hashed. Where the input is one tensor, `row` gives the `shape` of
    a row and whether it is `floating`. A `layout` is there where one example can be passed in several ways.
    """

    grid: Grid
    bank: Bank
    source: Tensor
    offsets: Tensor
    reads: list[str] | None
    row: dict[str, Any] | None
    layout: Layout | None
    by_probability = False  # whether a position must stand for a class, and never for a member

    def __init__(
        self,
        meaning: dict[str, Any],
        grid: Grid,
        bank: Bank,
        source: Tensor,
        offsets: Tensor,
        reads: list[str] | None = None,
        row: dict[str, Any] | None = None,
        layout: Layout | None = None,
    ) -> None:
        fields = {"meaning": meaning, "grid": grid, "bank": bank, "source": source, "offsets": offsets}
        added = {} if layout is None else {"layout": layout}  # format 1 has no such field
        super().__init__(**fields, reads=reads, row=row, **added)
        self.layout = layout
        self.output = Output(**meaning)

    @staticmethod
    def of(
        networks: Sequence[nn.Module],
        output: Output,
        inputs: Inputs,
        source: Tensor | None = None,
        offsets: Tensor | None = None,
        bank: NetworkBank | None = None,
        layout: Layout | None = None,
    ) -> "Members":
        """Members for rows like `inputs`. By default each network is one, and a new bank holds its copy."""
        features = (inputs if layout is None else layout.identity(inputs)).features()
        grid = Grid.fit(features)
        if source is None or offsets is None:
            source = torch.arange(len(networks))
            offsets = torch.zeros(len(networks), output.width)
        held: Bank
        if bank is not None:
            held = bank
        elif are_linear(networks):
            held = linear_bank(networks, grid, output.width)
        else:
            held = network_bank([deepcopy(network) for network in networks], inputs, output.width)
        reads = sorted(inputs.args[0]) if inputs.args and isinstance(inputs.args[0], Mapping) else None
        members = Members(
            asdict(output), grid, held, source, offsets.double(), reads, _row_of(inputs), layout
        )
        return members.to(features.device)

    def __len__(self) -> int:
        return len(self.source)

    def subset(self, chosen: Tensor) -> "Members":
        chosen = chosen.to(self.source.device)
        networks, source = self.source[chosen].unique(return_inverse=True)
        bank = self.bank.subset(networks)
        return self.replace(bank=bank, source=source, offsets=self.offsets[chosen])

    def scored(self, inputs: Inputs) -> Inputs:
        """`inputs` with the scores that the members share, if they share any."""
        if inputs.scores is None:
            inputs = replace(inputs, scores=self.bank.shared_scores(inputs))
        return replace(inputs, known=self.bank.known_scores(self._as_in_training(inputs)))

    def identity(self, inputs: Inputs) -> Inputs:
        """What is hashed and projected of these rows."""
        return self._identity_of(self._as_in_training(inputs))

    def project(self, inputs: Inputs, key: Tensor | None = None, *readers: nn.Module) -> ProjectedBatch:
        arguments = self._as_in_training(inputs)
        own = (self.bank,) if isinstance(self.bank, LinearBank) else ()  # no other reads the projections
        batch = ProjectedBatch(self._identity_of(arguments), key, self.grid, *own, *readers)
        batch.arguments = arguments
        return batch

    def _identity_of(self, arguments: Inputs) -> Inputs:
        return arguments if self.layout is None else self.layout.identity(arguments)

    def _as_in_training(self, inputs: Inputs) -> Inputs:
        if self.reads is None and len(inputs.args) == 1 and isinstance(inputs.args[0], Mapping):
            inputs = replace(inputs, args=(), kwargs={**inputs.args[0], **inputs.kwargs})  # a tokenizer's
        if self.layout is not None and self.reads is None:
            inputs = self.layout.bound(inputs)
        if not inputs.args and (self.row or self.reads):
            inputs = self._by_position(inputs)
        if self.reads is not None:
            first, *rest = inputs.args
            inputs = replace(
                inputs, args=({name: first[name] for name in self.reads if name in first}, *rest)
            )
            inputs = inputs if self.layout is None else self.layout.bound(inputs)
        if self.row and self.row["floating"]:  # so that 3 hashes as 3.0 does, and float64 is read once
            inputs = inputs.map(Tensor.float)
        return inputs if self.layout is None else self.layout.aligned(inputs)

    def _by_position(self, inputs: Inputs) -> Inputs:
        """The network's one argument came by keyword or, if it is a dict, entry by entry."""
        first, *others = inputs.kwargs.values()
        if not others and isinstance(first, Tensor if self.row else Mapping):
            return replace(inputs, args=(first,), kwargs={})
        return inputs if self.row else replace(inputs, args=(inputs.kwargs,), kwargs={})

    def forward(self, batch: ProjectedBatch, member: Tensor | None = None) -> Tensor:
        """Every member's decision `[rows, members, ...]`, or only that of each row's own `member`."""
        if member is None:
            # Each member's scores stay side by side in memory, which is what makes sums over members fast.
            scores = self.bank(batch).transpose(0, 1).index_select(0, self.source).transpose(0, 1)
            return self.output.decide(scores + self.offsets)
        scores = self.bank(batch, self.source.index_select(0, member))
        return self.output.decide(scores + self.offsets.index_select(0, member))

    def votes(self, inputs: Inputs) -> Tensor:
        """Every member's decision `[rows, members, ...]`, where nothing else is wanted of these rows."""
        if isinstance(self.bank, LinearBank) and self.output.kind == "binary":
            x = self.identity(inputs).features()
            if is_worth_screening(x, self.grid):
                scores, doubtful = screen(x, self.grid, self.bank, self.source, self.offsets)
                votes = self.output.decide(scores)
                votes[doubtful] = self(self.project(inputs.select(doubtful)))
                return votes
        return self(self.project(inputs))

    def mass(self, votes: Tensor, weights: Tensor) -> Tensor:
        """The members' weighted sum of indicators `[rows, width]`."""
        indicators = self.output.indicators(votes)
        if self.output.kind != "regression":
            return weights.double() @ indicators
        shares = indicators * weights.double()[:, None]
        first, *rest = shares.unbind(1)  # these are not integers, so the order of the sum is fixed
        return sum(rest, first)

    def contested(self, votes: Tensor) -> Tensor:
        """Marks the rows on which the members disagree. Only there does a strategy matter."""
        return (votes != votes[:, :1]).flatten(1).amax(1)  # ten times as fast as `any`


def are_linear(networks: Sequence[nn.Module]) -> bool:
    return all(type(network) in (nn.Linear, Zero) for network in networks)


def _row_of(inputs: Inputs) -> dict[str, Any] | None:
    if len(inputs.args) != 1 or inputs.kwargs or not isinstance(x := inputs.args[0], Tensor):
        return None
    return {"shape": list(x.shape[1:]), "floating": x.is_floating_point()}


def own_scores(members: Members, x: Tensor, member: Tensor) -> Tensor:
    """`[rows, width]`: what each row's own `member` gives it."""
    batch = members.project(Inputs((x,)))
    return members.bank(batch, members.source[member]) + members.offsets[member]


def mean_scores(members: Members, x: Tensor | Inputs, weights: Tensor) -> Tensor:
    """`[rows, width]`: the members' scores, weighted by `weights` `[members]` or `[rows, members]`."""
    inputs = x if isinstance(x, Inputs) else Inputs((x,))
    scores = members.bank(members.project(inputs)).index_select(1, members.source) + members.offsets
    shares = weights.double() / weights.sum(-1, keepdim=True)
    first, *rest = (scores * shares[..., None]).unbind(1)  # a fixed order gives the same bits in any batch
    return sum(rest, first)


def lead(scores: Tensor, label: Tensor) -> Tensor:
    """By how much the score of each row's `label` is above that of every other class.

    >>> lead(torch.tensor([[1.0, 5.0, 3.0], [1.0, 5.0, 3.0]]), torch.tensor([1, 0])).tolist()
    [2.0, -4.0]
    """
    others = scores.scatter(1, label[:, None], -torch.inf)
    return scores.gather(1, label[:, None])[:, 0] - others.amax(1)
