"""How rarely similar rows are treated differently."""

from typing import NamedTuple

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows

_QUERIES = 2_000
_CANDIDATES = 12_000
_MOST_NUMBERS = 2**24


class Orderliness(NamedTuple):
    same_member: float
    same_decision: float


class Neighbours:
    """Pairs of a row and its nearest distinct row, by Euclidean distance between the model's inputs.

    On large data both come from evenly spaced subsets, so the cost is bounded and the result an estimate.
    """

    def __init__(self, rows: Rows, width: int) -> None:
        self.rows = rows.thinned(max(256, min(_CANDIDATES, _MOST_NUMBERS // width)))
        x = self.rows.features(width)
        identity = fingerprint([x])
        x = x - x.mean(0)
        lengths = x.square().sum(1)
        self.first = torch.arange(0, len(x), -(-len(x) // _QUERIES), device=x.device)
        self.second = torch.cat(
            [
                torch.addmm(lengths, x[some], x.T, alpha=-2)
                .masked_fill_(identity[some, None] == identity, torch.inf)
                .argmin(1)
                for some in self.first.split(128)
            ]
        )

    def orderliness(self, model: Deterministic) -> Orderliness:
        def traced(inputs: Inputs, labels: Labels) -> Tensor:
            decision, member, *_ = model.explanation(inputs, labels.key)
            return torch.cat([member[:, None], decision.view(len(member), -1)], dim=1)

        values = self.rows.each(traced)
        first = values[self.first]
        second = values[self.second]
        # Regression values count as the same decision within a tenth of their range.
        tolerance = (values[:, 1:].max() - values[:, 1:].min()) / 10 if values.is_floating_point() else 0
        agree = ((first[:, 1:] - second[:, 1:]).abs() <= tolerance).all(1)
        return Orderliness((first[:, 0] == second[:, 0]).double().mean().item(), agree.double().mean().item())
