"""Folds the constraints' correction into one vector of weights.

To accept more of a cell's rows, the weights do best to move along the regression of that cell on the
features near the cut. So only the few factors of those directions are solved for.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from derand_torch.distillation.one_cut import Weights
from derand_torch.distillation.steering import closeness
from derand_torch.distillation.task import Candidate, Task
from derand_torch.kernels.heads import CellProbabilities, LinearLogits
from derand_torch.kernels.inputs import chunks
from derand_torch.kernels.linear_bank import LinearBank
from derand_torch.kernels.members import Members
from derand_torch.kernels.projection import Directions, Grid
from derand_torch.rates.cells import add_up
from derand_torch.solvers.ensemble import Ensemble

_RIDGE = 20.0  # in rows, so that a rare category gets little weight


def label_candidates(task: Task, scorer: CellProbabilities, rounds: int) -> Iterator[Iterator[Candidate]]:
    """From a linear model of the label, and then from the weights that come closest to the teacher."""
    label = scorer.label
    assert isinstance(label, LinearLogits)
    negative, positive = _coefficients(Directions(label.weight, label.unit), label.grid)
    start = positive - negative
    log_odds = Weights.of(start, label.grid, task.x).sums(task.x) + label.bias.diff()
    surprise = task.surprise(log_odds, scorer.odds)
    corrector = LinearCorrector(task, label.grid, start[None])
    yield corrector.candidates(start, surprise, rounds)
    if rounds and task.teacher is not None:
        yield corrector.candidates(corrector.regress(task.teacher), surprise, rounds)


def member_weights(members: Members, x: Tensor) -> Weights:
    """Of the first."""
    return Weights.of(_vectors(members)[0], members.grid, x)


def member_candidates(task: Task, ensemble: Ensemble, rounds: int) -> Iterator[Iterator[Candidate]]:
    """From the mean of linear members, and then from the best member of the pool."""
    members = ensemble.members
    grid = Grid(members.grid.scale.cpu(), members.grid.bits)
    vectors = _vectors(members)
    starts = [ensemble.weights.cpu().double() @ vectors]
    if (pool := ensemble.pool) is not None:
        of_pool = _vectors(pool.members)
        varied = of_pool.any(1).nonzero()[:, 0].tolist()
        best = min(varied, key=lambda index: task.steering.shortfall(pool.terms[index]), default=0)
        starts.append(of_pool[best])
    corrector = LinearCorrector(task, grid, torch.cat([vectors, torch.stack(starts)]))
    for start in starts:
        yield corrector.candidates(start, torch.zeros(len(task.x), dtype=torch.float64), rounds)


class LinearCorrector:
    """Changes only those weights that one of the `known` vectors uses. It may also move along those."""

    def __init__(self, task: Task, grid: Grid, known: Tensor) -> None:
        self.task = task
        self.grid = grid
        self.known = known
        self.is_free = known.any(0)
        self.is_free[list(task.unread)] = False
        # A monotone score is any multiple, but a negative one, of each of the `rises`, and a free rest.
        rises = []
        self.is_ordered = torch.zeros_like(self.is_free)
        for order in [order for order in task.orders if self.is_free[list(order.features)].any()]:
            self.is_ordered[list(order.features)] = True
            for first in order.features[1:] if order.is_run else order.features:
                rises.append(torch.zeros(grid.width, dtype=torch.float64))
                rises[-1][first : order.features.stop] = order.direction
        self.rises = torch.stack(rises) if rises else known[:0]
        self.is_free &= ~self.is_ordered

    def candidates(self, weights: Tensor, surprise: Tensor, rounds: int) -> Iterator[Candidate]:
        weights = self._made_monotone(weights, surprise)
        for done in range(rounds + 1):
            if done:
                weights, surprise = self._corrected(weights, surprise)
            build = partial(Weights.of, weights, self.grid, self.task.x[self.task.sample])
            note = "one vector of weights" + ", corrected for the constraints" * bool(done)
            yield Candidate(build, build().sums(self.task.x), surprise, note)

    def regress(self, margins: Tensor) -> Tensor:
        """The weights whose scores are closest to the `margins` near zero, but for a constant."""
        covariance, weighted = self._moments(margins)
        used = self.is_free | self.is_ordered
        with_margins = margins[self.task.sample] @ weighted[:, used]
        solved = torch.linalg.solve(covariance[used][:, used], with_margins)
        return covariance.new_zeros(len(used)).masked_scatter(used, solved)

    def _made_monotone(self, weights: Tensor, surprise: Tensor) -> Tensor:
        """The monotone weights whose scores are closest near the cut."""
        from scipy.optimize import lsq_linear

        amounts = self._amounts(weights)
        if (amounts >= 0).all() and torch.allclose(amounts @ self.rises, weights * self.is_ordered):
            return weights
        basis = torch.cat([self.rises, torch.eye(len(weights), dtype=torch.float64)[self.is_free]])
        margins = self._margins(weights, surprise)
        root = torch.linalg.cholesky(self._moments(margins)[0]).T
        fixed = weights * ~(self.is_free | self.is_ordered)
        lowest = np.where(np.arange(len(basis)) < len(self.rises), 0, -np.inf)
        found = lsq_linear(root @ basis.T, root @ (weights - fixed), (lowest, np.inf), method="bvls").x
        return fixed + torch.from_numpy(found.clip(lowest)) @ basis

    def _corrected(self, weights: Tensor, surprise: Tensor) -> tuple[Tensor, Tensor]:
        steering = self.task.steering
        free = self.is_free
        margins = self._margins(weights, surprise)
        covariance, weighted = self._moments(margins)
        held, cells = steering.cells[self.task.sample].unique(return_inverse=True)
        with_cells = add_up(weighted, cells, len(held))
        to_cells = torch.zeros_like(with_cells)
        to_cells[:, free] = torch.linalg.solve(covariance[free][:, free], with_cells[:, free].T).T
        basis = torch.cat([(weights * ~self.is_ordered)[None], self.rises, to_cells, self.known * free])
        parts = torch.column_stack([self._products(basis), torch.ones(len(surprise))])
        parts[:, 0] += surprise
        floored = torch.cat([torch.ones(1), self._amounts(weights).clamp(min=0)])
        start = parts.new_zeros(parts.shape[1])
        start[: len(floored)] = floored
        start[-1] = -steering.best_cut(parts @ start, constrained=False)
        factors = steering.steer(parts, start, is_floored=torch.arange(len(start)) < len(floored))
        return factors[:-1] @ basis, factors[0] * surprise

    def _amounts(self, weights: Tensor) -> Tensor:
        """How much of each of the `rises` the weights hold."""
        return torch.linalg.solve(self.rises @ self.rises.T, self.rises @ weights)

    def _margins(self, weights: Tensor, surprise: Tensor) -> Tensor:
        scores = self._products(weights[None])[:, 0] + surprise
        return scores - self.task.steering.best_cut(scores, constrained=False)

    def _products(self, vectors: Tensor) -> Tensor:
        return torch.cat([block.double() @ vectors.T for block in chunks(self.task.x)])

    def _moments(self, margins: Tensor) -> tuple[Tensor, Tensor]:
        """Near the cut: the features' covariance, with a ridge, and the features centred and weighted."""
        rows = self.task.sample
        weight = closeness(margins[rows]) * self.task.weight[rows]
        weight /= weight.sum()
        x = self.task.x[rows].double()
        x -= weight @ x
        weighted = x * weight[:, None]
        covariance = weighted.T @ x
        ranges = (x.amax(0) - x.amin(0)).minimum(4 * x.std(0, correction=0) + 1)
        covariance += torch.diag(_RIDGE / len(x) * (ranges / 4).square() + 1e-12)
        return covariance, weighted


def _vectors(members: Members) -> Tensor:
    assert isinstance(members.bank, LinearBank)
    return _coefficients(members.bank.directions, members.grid)[members.source.cpu()]


def _coefficients(directions: Directions, grid: Grid) -> Tensor:
    return (directions.weight * directions.unit[:, None] * grid.scale.double()).cpu()
