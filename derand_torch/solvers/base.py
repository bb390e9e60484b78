"""What a solver is, and the snapshots that it collects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.rates import surrogates
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.mixing import best_mixture

CONSTANT = -1  # the `source` of a member that ignores its input


@dataclass
class Snapshots:
    """Candidate members during training: network `source[j]`, `offsets[j]`, and its `terms[j]`."""

    source: Tensor
    offsets: Tensor
    terms: Tensor
    networks: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # weights, by the step of each

    def add(self, source: int, offsets: Tensor, terms: Tensor) -> None:
        self.source = torch.cat([self.source, torch.full((len(offsets),), source)])
        self.offsets = torch.cat([self.offsets, offsets.double()])
        self.terms = torch.cat([self.terms, terms])

    def keep(self, networks: set[int]) -> None:
        kept = torch.isin(self.source, torch.tensor([CONSTANT, *networks]))
        self.source = self.source[kept]
        self.offsets = self.offsets[kept]
        self.terms = self.terms[kept]
        self.networks = {step: state for step, state in self.networks.items() if step in networks}


class Solver:
    """Moves the multipliers, turns them into a loss, and weighs the members at the end.

    `multipliers` has one entry for each form of the problem's goal and then of its limits.
    """

    is_held_out = False  # whether `labels` are of other rows than those that the loss sees

    def __init__(self, compiled: CompiledProblem, labels: Labels) -> None:
        self.compiled = compiled
        self.labels = labels
        self.device = labels.y.device
        self.row_counts = compiled.row_counts(labels)
        self.edges = torch.tensor(compiled.edges, device=self.device)
        self.multipliers = torch.zeros(len(compiled.goal) + len(compiled.limits), dtype=torch.float64)

    def interval(self, steps: float, steps_per_epoch: float) -> float:
        """How many optimizer steps lie between two snapshots, unless the user says."""
        raise NotImplementedError

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor:
        raise NotImplementedError

    def step(self, total: Callable[[Tensor], Tensor]) -> None:
        """Called after each optimizer step. `total` sums a tensor over processes."""

    def start(self) -> Snapshots:
        width = self.compiled.output.width
        terms = 2 * len(self.compiled.rates) + 1
        empty = torch.zeros(0, width + terms, dtype=torch.float64)
        return Snapshots(torch.zeros(0, dtype=torch.long), *empty.split([width, terms], dim=1))

    def observe(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        """Add the members that the network of this step offers, given its `scores` on `self.labels`' rows."""
        offsets = torch.zeros(1, scores.shape[1])
        snapshots.add(step, offsets, measure(self.compiled, scores, offsets, self.labels))

    def weigh(self, terms: Tensor) -> Tensor:
        return best_mixture(self.compiled, terms)

    def state_dict(self) -> dict[str, Any]:
        return {"multipliers": self.multipliers.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.multipliers = state["multipliers"].to(self.multipliers.device)


def by_constraint(compiled: CompiledProblem, multipliers: Tensor) -> Tensor:
    """From a solver's multipliers, which are those of the goal's forms and then of the limits."""
    of_limits = multipliers[len(compiled.goal) :].cpu()
    return of_limits.new_zeros(len(compiled.problem.constraints)).index_add_(0, compiled.owner, of_limits)


def measure(compiled: CompiledProblem, scores: Tensor, offsets: Tensor, labels: Labels) -> Tensor:
    """The terms `[members, terms]` of one network's `scores` under each row of `offsets`."""
    decisions = compiled.output.decide(scores[:, None] + offsets.to(scores))
    return compiled.terms(compiled.table(decisions, labels))


def constants(compiled: CompiledProblem, labels: Labels) -> tuple[Tensor, Tensor]:
    """Offsets and terms of the members that give every row the same answer. They meet any parity."""
    output = compiled.output
    if output.kind == "regression":
        offsets = surrogates.weighted(labels.y.double()[:, None], labels).mean().view(1, 1).cpu()
    elif output.kind == "multiclass":
        offsets = torch.eye(output.width)
    else:
        offsets = torch.tensor([[-1.0], [1.0]]).expand(2, output.width)
    if output.kind == "regression":
        return offsets, measure(
            compiled, torch.zeros(len(labels), 1, device=labels.y.device), offsets, labels
        )
    rows = compiled.row_counts(labels)[:, ROWS, None]
    events = pad(output.indicators(output.decide(offsets)), (0, 1), value=1.0)
    return offsets, compiled.terms(rows * events[:, None])
