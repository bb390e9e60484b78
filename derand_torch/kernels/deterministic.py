"""The deterministic modules that strategies produce."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.clusters import Key
from derand_torch.kernels.curves import margins_of, probabilities_at
from derand_torch.kernels.devices import exact_device, has_float64
from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.heads import Heads
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.kernels.network_bank import NetworkBank
from derand_torch.kernels.projection import ProjectedBatch
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.kernels.selectors import Selector

# Rows decided at once, so that memory does not grow with the batch.
_CPU_BLOCK = 125_000
_DEVICE_BLOCK = 2**20
_SAMPLE = 1024  # rows of a block that show how many are contested


class Explanation(NamedTuple):
    """Why each row got its decision. `member` and `cluster` are −1 where none was chosen."""

    decision: Tensor
    member: Tensor
    cluster: Tensor
    probability: Tensor  # the ensemble's: of a positive (per head), of the decided class, or its mean value


def whole_weights(weights: Tensor) -> Tensor:
    """Probabilities as integers that sum to RANGE, so that sums of them are exact.

    >>> whole_weights(torch.tensor([1.0, 3.0])).tolist()
    [1073741824, 3221225472]
    """
    ends = (weights.double().cumsum(0) / weights.double().sum() * RANGE).round().long()
    return ends.diff(prepend=ends.new_zeros(1))


def class_at(position: Tensor, mass: Tensor) -> Tensor:
    """The inverse CDF over classes, highest first, of `mass` `[rows, classes]` out of RANGE.

    With two classes this is the paper's f(x) ≥ (2h − 1)/2k, for h = position + 1.

    >>> class_at(torch.tensor([2, 3]), torch.tensor([[RANGE - 3, 3]] * 2)).tolist()
    [1, 0]
    """
    return (mass.cumsum(1)[:, :-1] < (RANGE - position)[:, None]).long().sum(1)


class Deterministic(SavedModule):
    """Call it as the trained module was called. It returns decisions, not scores.

    It runs on its input's device. Moving it there first saves a copy of its weights on every call. On a
    device without float64, such as Apple's MPS, the exact arithmetic runs on the CPU.
    """

    members: Members
    weights: Tensor  # [members], out of RANGE
    origin: Mapping[str, Any] = MappingProxyType({})  # how its strategy arrived at it, for the certificate
    has_own_calibration = False  # whether its strategy has put the score's curve in `origin`

    def forward(self, *args: Any, key: Tensor | None = None, **kwargs: Any) -> Tensor:
        inputs = Inputs(args, kwargs)
        if torch.compiler.is_exporting():
            return self.decide(self._project(inputs, key))
        return self.decisions(inputs, key)

    def explain(self, *args: Any, key: Tensor | None = None, **kwargs: Any) -> Explanation:
        return self.explanation(Inputs(args, kwargs), key)

    def predict_score(self, *args: Any, key: Tensor | None = None, **kwargs: Any) -> Tensor:
        """The estimated probability that each row's label is 1, or with more than two classes that of each.

        It has no say in the decision, so a row may be accepted with a lower score than another that is not.
        """
        probabilities = self.label_probabilities(Inputs(args, kwargs))
        return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities

    def label_probabilities(self, inputs: Inputs) -> Tensor:
        """`[rows, classes]`."""
        return _beside(inputs, torch.cat(self._in_blocks(type(self)._label_probabilities, inputs, None)))

    def decisions(self, inputs: Inputs, key: Tensor | None) -> Tensor:
        return _beside(inputs, torch.cat(self._in_blocks(type(self)._decide_block, inputs, key)))

    def explanation(self, inputs: Inputs, key: Tensor | None) -> Explanation:
        blocks = self._in_blocks(Deterministic._explain, inputs, key)
        return Explanation(*(_beside(inputs, torch.cat(column)) for column in zip(*blocks, strict=True)))

    def readers(self) -> tuple[SavedModule, ...]:
        """The parts besides the members whose projections a view must hold."""
        return ()

    def decide(self, batch: ProjectedBatch) -> Tensor:
        raise NotImplementedError

    def trace(self, batch: ProjectedBatch, votes: Tensor, decision: Tensor) -> tuple[Tensor, Tensor]:
        """The member and cluster behind each decision."""
        raise NotImplementedError

    def _project(self, inputs: Inputs, key: Tensor | None) -> ProjectedBatch:
        return self.members.project(inputs, key, *self.readers())

    def _decide_block(self, inputs: Inputs, key: Tensor | None) -> Tensor:
        return self.decide(self._project(inputs, key))

    def _explain(self, inputs: Inputs, key: Tensor | None) -> Explanation:
        output = self.members.output
        batch = self._project(inputs, key)
        votes = self.members(batch)
        decision = self.decide(batch)
        mean = self.members.mass(votes, self.weights) / RANGE
        probability = mean.gather(1, decision[:, None]) if output.kind == "multiclass" else mean
        return Explanation(decision, *self.trace(batch, votes, decision), probability.squeeze(1))

    def _label_probabilities(self, inputs: Inputs, key: Tensor | None) -> Tensor:
        if isinstance(bank := self.members.bank, Heads):
            return bank.scorer.label_probabilities(inputs.features())
        if "calibration" not in self.origin:
            raise DerandError(
                "This model was saved without the calibration that a classifier's score needs. Train it "
                "again with `derand train`, or with dr.Derandomize on labelled rows and a problem."
            )
        return probabilities_at(self.origin["calibration"], margins_of(self.members, self.weights, inputs))

    def _in_blocks(
        self, fn: Callable[[Any, Inputs, Tensor | None], Any], inputs: Inputs, key: Tensor | None
    ) -> list[Any]:
        if not (tensors := inputs.tensors()):
            raise DerandError(
                "The model takes tensors with one entry a row. For raw rows, load it and predict."
            )
        if key is not None and (not isinstance(key, Tensor) or key.numel() != inputs.rows):
            raise DerandError(f"key must be a tensor with one id for each of the {inputs.rows} rows.")
        device = exact_device(tensors[0].device)
        inputs = inputs.map(lambda tensor: tensor.to(device))
        key = None if key is None else key.to(device)
        model = self if device == self.weights.device else deepcopy(self).to(device)
        most = _CPU_BLOCK if device.type == "cpu" else _DEVICE_BLOCK
        rows = min(most, max(256, 2**23 // self.members.offsets.numel()))
        with torch.no_grad():
            return [fn(model, inputs[b], None if key is None else key[b]) for b in inputs.blocks(rows)]


def _beside(inputs: Inputs, result: Tensor) -> Tensor:
    """On the inputs' device, in a type that it has."""
    device = inputs.tensors()[0].device
    is_too_wide = result.dtype == torch.float64 and not has_float64(device)
    return (result.float() if is_too_wide else result).to(device)


class Vote(Deterministic, tag="vote"):
    """The weighted majority, the most probable class, or the weighted mean."""

    def __init__(self, members: Members, weights: Tensor) -> None:
        super().__init__(members=members, weights=weights)

    def decide(self, batch: ProjectedBatch) -> Tensor:
        output = self.members.output
        mean = self.members.mass(self.members(batch), self.weights) / RANGE
        return output.decide(mean - 0.5 if output.kind == "binary" else mean)

    def trace(self, batch: ProjectedBatch, votes: Tensor, decision: Tensor) -> tuple[Tensor, Tensor]:
        none = torch.full((len(votes),), -1, device=votes.device)
        return (none + 1 if len(self.members) == 1 else none), none


class ByMember(Deterministic, tag="by_member"):
    """The member whose interval of cumulative weight holds the row's position decides, and only it runs."""

    selector: Selector

    def __init__(self, members: Members, weights: Tensor, selector: Selector) -> None:
        super().__init__(members=members, weights=weights, selector=selector)

    def readers(self) -> tuple[SavedModule, ...]:
        return (self.selector,)

    def decide(self, batch: ProjectedBatch) -> Tensor:
        return self.members(batch, self._member_at(self.selector(batch)[1]))

    def trace(self, batch: ProjectedBatch, votes: Tensor, decision: Tensor) -> tuple[Tensor, Tensor]:
        cluster, position = self.selector(batch)
        return self._member_at(position), cluster

    def chooser(self, votes: Tensor) -> Callable[[Tensor], Tensor]:
        """`choose` for rows whose positions will be drawn many times."""
        return lambda position: self.choose(votes, position)

    def choose(self, votes: Tensor, position: Tensor) -> Tensor:
        """As `decide`, from every member's votes."""
        return votes[torch.arange(len(votes), device=votes.device), self._member_at(position)]

    def _member_at(self, position: Tensor) -> Tensor:
        return torch.bucketize(position, self.weights.cumsum(0), right=True)

    def _runs_every_member(self) -> bool:
        bank = self.members.bank
        return isinstance(bank, Heads) or (isinstance(bank, NetworkBank) and bank.costs_one_network())

    def _decide_block(self, inputs: Inputs, key: Tensor | None) -> Tensor:
        """Where every member runs anyway, only the rows on which they disagree need a position."""
        has_key = isinstance(self.selector.clusters, Key)  # it is cheap to read, and its absence is refused
        would_stall = not self.weights.is_cpu  # a device would wait for the count of those rows
        if has_key or would_stall or not self._runs_every_member():
            return super()._decide_block(inputs, key)
        votes = self.members.votes(inputs)
        sample = self.members.contested(votes[:_SAMPLE])
        if 2 * int(sample.count_nonzero()) > len(sample):  # too many to be worth copying
            return self.choose(votes, self._positions(inputs))
        decisions = votes[:, 0]
        if len(contested := self.members.contested(votes).nonzero()[:, 0]):
            decisions[contested] = self.choose(votes[contested], self._positions(inputs.select(contested)))
        return decisions

    def _positions(self, inputs: Inputs) -> Tensor:
        batch = ProjectedBatch(self.members.identity(inputs), None, self.members.grid, self.selector)
        return self.selector(batch)[1]


class ByProbability(ByMember, tag="by_probability"):
    """The class whose interval of the ensemble's probability holds the row's position."""

    def decide(self, batch: ProjectedBatch) -> Tensor:
        return self.choose(self.members(batch), self.selector(batch)[1])

    def _runs_every_member(self) -> bool:
        return True

    def choose(self, votes: Tensor, position: Tensor) -> Tensor:
        return self.chooser(votes)(position)

    def chooser(self, votes: Tensor) -> Callable[[Tensor], Tensor]:
        mass = self.members.mass(votes, self.weights)
        if mass.shape[1] == 1:
            return lambda position: (mass[:, 0] > position.double()).long()
        return lambda position: class_at(position.double(), mass)

    def trace(self, batch: ProjectedBatch, votes: Tensor, decision: Tensor) -> tuple[Tensor, Tensor]:
        """The class's interval is shared out among the members that vote for it, in their order."""
        cluster, position = self.selector(batch)
        within = position - ((votes > decision[:, None]) * self.weights).sum(1)
        ends = ((votes == decision[:, None]) * self.weights).cumsum(1)
        return (ends <= within[:, None]).sum(1), cluster
