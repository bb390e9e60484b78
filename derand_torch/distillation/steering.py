"""Finds the weighted sum of a few scores that, cut at zero, meets the constraints at the least loss.

Rates are counted exactly, and only their slopes come from a soft cut. Each step solves the problem
linearised in this way, and moves the margins of the rows near the cut as little as it can.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.rates.cells import ROWS, add_up
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.cuts import Cuts

_STEPS = 15
_LAST_RADIUS = 0.05  # of a step, as the typical change of a margin near the cut, in widths of the soft cut
_SOFT_SHARE = 0.15  # of the rows lie within one width of the cut
_REACH = 6  # widths, beyond which a row has no slope
_SAMPLE = 2_000  # rows that show the width
_PULL = 3.0  # of the objective on a step
_PENALTY = 1e4  # on a limit's squared excess
_RIDGE = 1e-3
_NUDGE = 1e-4  # for slopes by differences
_MOST_FORMS = 200  # in one step: the most exceeded


class Shortfall(NamedTuple):
    """The smaller is the better model."""

    violation: float  # zero where the constraints are met
    loss: float


class _Near(NamedTuple):
    """The problem near the cut. Each direction moves the margins there by one width, and no two alike."""

    directions: Tensor  # [k, k]
    slopes: Tensor  # [k, cells], of the counts along them
    density: float  # of the rows
    rows: Tensor
    weighted: Tensor  # their parts

    def step_for(self, change: Tensor) -> Tensor:
        """The step that comes closest to that `change` in the margins."""
        return change[self.rows] @ self.weighted @ self.directions


class Steering:
    """A problem on some rows, which it knows only by their margins."""

    room = 0.003  # aimed for inside each limit, since counts move in jumps

    def __init__(self, compiled: CompiledProblem, labels: Labels) -> None:
        self.compiled = compiled
        self.cells = compiled.cells(labels)
        self.weight = torch.ones(len(labels), dtype=torch.float64) if labels.weight is None else labels.weight
        self._row_counts = compiled.row_counts(labels)[:, ROWS]

    def terms(self, margins: Tensor) -> Tensor:
        return self._terms(self._accepted(margins))

    def shortfall(self, terms: Tensor) -> Shortfall:
        return Shortfall(max(0.0, self.compiled.violation(terms).item()), self.compiled.loss(terms).item())

    def judge(self, margins: Tensor) -> Shortfall:
        return self.shortfall(self.terms(margins))

    def best_cut(self, scores: Tensor, constrained: bool = True) -> float:
        """By the violation, then the loss. It lies midway between two of the scores, or beyond all."""
        cuts = Cuts(scores, self.cells, len(self._row_counts), self.weight)
        edges = torch.cat([scores.new_zeros(1), cuts.edges])  # those skip some scores, and `steer` aims at 0
        terms = self._terms(torch.cat([self._accepted(scores)[None], cuts.accepted]))
        violations = self.compiled.violation(terms).clamp(min=0) * constrained
        losses = self._cut_losses(scores, edges, terms)
        edge = edges[losses.where(violations == violations.min(), torch.inf).argmin()]
        above = scores > edge
        if above.all() or not above.any():
            return edge.item()
        return (scores[above].min() + scores[~above].max()).item() / 2

    def steer(self, parts: Tensor, start: Tensor, is_floored: Tensor, radius: float = 1.0) -> Tensor:
        """The best factors that it finds for `parts` `[rows, k]`. Those `is_floored` are not negative."""
        tried = []
        factors = start
        for allowed in np.geomspace(radius, _LAST_RADIUS, _STEPS):
            margins = parts @ factors
            accepted = self._accepted(margins)
            tried.append((self.judge(margins), factors))
            near = self._linearised(parts, margins)
            terms = self._terms(torch.cat([accepted[None], accepted + _NUDGE * near.slopes]))
            pull = _PULL * allowed / near.density
            downhill = self._downhill(terms, margins, near, pull)
            step = self._step(
                terms, downhill, factors[is_floored], near.directions[is_floored], allowed, pull
            )
            factors = factors + near.directions @ step
            factors = factors.where(~is_floored, factors.clamp(min=0))
        return min(tried, key=lambda pair: pair[0])[1]

    def _cut_losses(self, scores: Tensor, edges: Tensor, terms: Tensor) -> Tensor:
        return self.compiled.loss(terms).nan_to_num(torch.inf)

    def _downhill(self, terms: Tensor, margins: Tensor, near: _Near, pull: float) -> Tensor:
        """The step that there would be without limits."""
        return -pull * _slopes(self.compiled.loss(terms) / self.compiled.goal_size)

    def _accepted(self, margins: Tensor) -> Tensor:
        return add_up(self.weight * (margins > 0), self.cells, len(self._row_counts))

    def _terms(self, accepted: Tensor) -> Tensor:
        return self.compiled.terms(torch.stack([accepted, self._row_counts.expand_as(accepted)], dim=-1))

    def _linearised(self, parts: Tensor, margins: Tensor) -> _Near:
        width = soft_width(margins, _SOFT_SHARE)
        near = ((margins.abs() < _REACH * width) & (self.weight > 0)).nonzero()[:, 0]
        soft = torch.sigmoid(margins[near] / width)
        slope = self.weight[near] * soft * (1 - soft)
        moves = parts.index_select(0, near) / width
        weighted = moves * slope[:, None]
        mass = slope.sum().clamp(min=1e-12 * self.weight.sum())
        metric = weighted.T @ moves / mass
        metric += torch.diag(_RIDGE * metric.diag() + 1e-9)
        directions = torch.linalg.inv(torch.linalg.cholesky(metric)).T
        by_cell = add_up(weighted, self.cells[near], len(self._row_counts))
        density = (mass / self.weight.sum()).item()
        return _Near(directions, (by_cell @ directions).T, density, near, weighted / (mass * width))

    def _step(
        self, terms: Tensor, downhill: Tensor, floored: Tensor, lifts: Tensor, radius: float, pull: float
    ) -> Tensor:
        """`terms` are the present ones, then those after a nudge along each direction.

        It minimises |z − downhill|²/2·pull + penalty·|excess|²/2, whose dual is non-negative least squares.
        """
        from scipy.optimize import nnls  # deciding needs no SciPy

        compiled = self.compiled
        forms = compiled.excess(terms[0]).nan_to_num(-torch.inf).argsort(descending=True)[:_MOST_FORMS]
        values = compiled.excess(terms, forms)
        sizes = lifts.norm(dim=1)
        gradient = -downhill.numpy() / pull
        jacobian = torch.cat([_slopes(values), -lifts.T / sizes], dim=1).numpy()
        excess = torch.cat([values[0].nan_to_num(-1.0) + self.room, -floored / sizes]).numpy()
        penalty = _PENALTY
        while True:
            matrix = np.vstack([pull**0.5 * jacobian, np.eye(len(excess)) / penalty**0.5])
            target = np.concatenate([-(pull**0.5) * gradient, penalty**0.5 * excess])
            step = -pull * (gradient + jacobian @ nnls(matrix, target, maxiter=30 * len(excess))[0])
            if (length := np.linalg.norm(step)) <= 1.5 * radius:
                return torch.from_numpy(step)
            shrink = max(2.0, length / radius / 2)
            pull /= shrink
            penalty /= shrink


class Nearest(Steering):
    """The same constraints. The loss is the weight of the rows whose `wanted` margins have the other sign."""

    room = 0.001  # more would take more flips

    def __init__(self, steering: Steering, wanted: Tensor) -> None:
        vars(self).update(vars(steering))
        self.wanted = wanted

    def judge(self, margins: Tensor) -> Shortfall:
        missed = self.weight[(margins > 0) != (self.wanted > 0)].sum()
        return super().judge(margins)._replace(loss=missed.item())

    def _cut_losses(self, scores: Tensor, edges: Tensor, terms: Tensor) -> Tensor:
        ranked = scores.sort()
        declining = torch.where(self.wanted > 0, self.weight, -self.weight)[ranked.indices].cumsum(0)
        return pad(declining, (1, 0))[torch.searchsorted(ranked.values, edges, right=True)]

    def _downhill(self, terms: Tensor, margins: Tensor, near: _Near, pull: float) -> Tensor:
        return near.step_for(self.wanted - margins)


def _slopes(values: Tensor) -> Tensor:
    return ((values[1:] - values[0]) / _NUDGE).nan_to_num(0.0, 0.0, 0.0)


def soft_width(margins: Tensor, share: float) -> float:
    """The distance from the cut within which that `share` of the rows lie."""
    sample = margins[:: max(1, len(margins) // _SAMPLE)].abs()
    return max(sample.quantile(share).item(), 1e-3 * sample.mean().item()) or 1.0


def closeness(margins: Tensor) -> Tensor:
    """Weights that make a regression closest where it can change a decision."""
    soft = torch.sigmoid(margins / soft_width(margins, 2 * _SOFT_SHARE))
    return 4 * soft * (1 - soft) + 0.02
