"""Trains the linear model at every pair of step sizes side by side, as the columns of one matrix.

`derand train +experiment=paper` takes the same steps for one pair after another, through Lightning and
autograd. The multipliers here are the package's own; only the surrogates' slopes are written out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from derand_torch.app.run.setup import Setup
from derand_torch.fitting.networks.descent import SOLVERS
from derand_torch.rates.surrogates import EDGE_WIDTH
from derand_torch.solvers.proxy import ProxyLagrangian
from derand_torch.training.modules import WhitenedLinear

_BLOCK = 2048  # rows whose temporaries stay in the processor's cache
_HINGES = torch.tensor([-1.0, 0.0, 1.0])[:, None]  # a cost's kink, the decision, and a gain's kink


@dataclass(frozen=True)
class Training:
    """The snapshots at one pair of step sizes."""

    lr: float
    step_size: float
    weights: Tensor  # [snapshots, features]
    biases: Tensor  # [snapshots, heads]
    terms: Tensor  # [snapshots, terms], on the training rows

    def network(self, snapshot: int) -> nn.Linear:
        layer = nn.utils.skip_init(nn.Linear, self.weights.shape[1], self.biases.shape[1])
        layer.weight.data.copy_(self.weights[snapshot])
        layer.bias.data.copy_(self.biases[snapshot])
        return layer


@dataclass(frozen=True)
class _Block:
    """Rows of one cell, which share their prices."""

    cell: int
    x: Tensor  # [rows, features], whitened
    y: Tensor


def train_grid(setup: Setup) -> list[Training]:
    config, compiled = setup.config, setup.compiled
    pairs = list(product(config["search"]["lr"], config["search"]["step_size"]))
    lrs, step_sizes = torch.tensor(pairs, dtype=torch.float64).T
    x, labels = setup.dataset.splits["train"].x, setup.rows["train"].labels
    layer = WhitenedLinear(x, compiled.output.width, shared=True)
    blocks = list(_blocks((x - layer.mean) @ layer.whitening, labels.y, compiled.cells(labels)[:, 0]))
    solver = SOLVERS[config["solver"]["name"]](compiled, labels, step_sizes[:, None, None])
    slopes_of = _soft_bins if compiled.output.kind == "regression" else _hinges
    penalty = layer.whitening @ layer.whitening.T / len(x)

    # Adam's step is proportional to its rate, so one Adam of rate 1 serves all.
    sizes = [x.shape[1], compiled.output.width]
    travelled = torch.zeros(len(pairs), sum(sizes))
    adam = torch.optim.Adam([travelled], lr=1.0, fused=True)
    snapshots = []
    for step in range(config["trainer"]["max_steps"] + 1):
        coefficients, intercepts = (lrs[:, None].float() * travelled).split(sizes, dim=1)
        gradient, table = slopes_of(solver, blocks, coefficients, intercepts)
        if step and step % config["solver"]["every"] == 0:
            weights = coefficients @ layer.whitening
            snapshots.append((weights, intercepts - (weights @ layer.mean)[:, None], table))
        travelled.grad = gradient / len(x)
        travelled.grad[:, : x.shape[1]] += coefficients @ penalty
        adam.step()
        solver.respond(table)
    weights, biases, tables = (torch.stack(each, dim=1) for each in zip(*snapshots, strict=True))
    each_pair = zip(pairs, weights, biases, compiled.terms(tables), strict=True)
    return [Training(*pair, *own) for pair, *own in each_pair]


def _blocks(x: Tensor, y: Tensor, cells: Tensor) -> Iterator[_Block]:
    for cell in cells.unique().tolist():
        for rows in (cells == cell).nonzero()[:, 0].split(_BLOCK):
            yield _Block(cell, x[rows], y[rows])


def _hinges(
    solver: ProxyLagrangian, blocks: list[_Block], coefficients: Tensor, intercepts: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed gradient of `surrogates.hinge`, and the table of counts.

    Its slope in a head's margin m is cost·[m > -1] + gain·[m > 1] - gain.
    """
    pairs, heads = intercepts.shape
    prices = solver.prices().expand(pairs, -1, -1, -1)
    costs, gains = prices.clamp(min=0).sum(1), -prices.clamp(max=0).sum(1)  # [pairs, cells, heads]
    jumps = torch.cat([costs, torch.zeros_like(costs), gains], dim=2)
    lowest = -gains.sum(2)
    thresholds = (_HINGES - intercepts[:, None]).view(pairs, -1, 1)
    by_coefficient = torch.zeros_like(coefficients)
    passed = torch.zeros_like(jumps)
    for block in blocks:
        scores = (coefficients @ block.x.T)[:, None]
        above = torch.gt(scores, thresholds, out=torch.empty(pairs, 3 * heads, len(block.x)))
        slopes = torch.baddbmm(lowest[:, block.cell, None, None], jumps[:, block.cell, None], above)
        by_coefficient.addmm_(slopes[:, 0], block.x)
        passed[:, block.cell] += above.sum(2)
    rows = solver.row_counts[:, -1:].float()
    past_cost, accepted, past_gain = passed.split(heads, dim=2)
    by_intercept = (costs * past_cost + gains * (past_gain - rows)).sum(1)
    return torch.cat([by_coefficient, by_intercept], dim=1), _table(solver, accepted)


def _soft_bins(
    solver: ProxyLagrangian, blocks: list[_Block], coefficients: Tensor, intercepts: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed gradient of `surrogates.soft_bins`, and the table of counts."""
    pairs = len(intercepts)
    prices = solver.prices().expand(pairs, -1, -1, -1).sum(1)  # [pairs, cells, the error and the edges]
    edges = solver.edges[:, None]
    by_coefficient = torch.zeros_like(coefficients)
    by_intercept = torch.zeros_like(intercepts)
    events = torch.zeros_like(prices)
    for block in blocks:
        scores = torch.addmm(intercepts, coefficients, block.x.T)[:, None]
        of_error, of_edges = prices[:, block.cell, None].tensor_split([1], dim=2)
        soft = (scores / EDGE_WIDTH - edges / EDGE_WIDTH).sigmoid_()
        bumps = soft.addcmul_(soft, soft, value=-1)
        slopes = torch.baddbmm(2 * of_error * (scores - block.y), of_edges, bumps, alpha=1 / EDGE_WIDTH)
        by_coefficient.addmm_(slopes[:, 0], block.x)
        by_intercept += slopes.sum(2)
        decisions = solver.compiled.output.decide(scores[..., None])
        events[:, block.cell, :1] += (decisions - block.y).square().sum(2)
        events[:, block.cell, 1:] += torch.ge(decisions, edges, out=bumps).sum(2)
    return torch.cat([by_coefficient, by_intercept], dim=1), _table(solver, events)


def _table(solver: ProxyLagrangian, events: Tensor) -> Tensor:
    rows = solver.row_counts[:, -1:].expand(len(events), -1, -1)
    return torch.cat([events.double(), rows], dim=2)
