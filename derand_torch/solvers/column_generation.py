"""The default solver. The multipliers follow the dual values of a linear program over all snapshots."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.errors import DerandError
from derand_torch.rates import surrogates
from derand_torch.rates.cells import ROWS, of_rows
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import CONSTANT, Snapshots, Solver, constants, measure
from derand_torch.solvers.cuts import Cuts
from derand_torch.solvers.mixing import priced_mixture
from derand_torch.solvers.program import Mixture

PENALTY = 10.0  # the price of exceeding a constraint while no mixture is feasible; it bounds the multipliers
_NEAR = 0.15  # multipliers within this share of the duals have reached them
_PLAIN_SHARE = 0.2  # of the usual loss, since the expected cost has no gradient on confident mistakes
_SHIFTS = 16  # steps of the multipliers on one snapshot's scores
_KEPT_SHIFTS = 3
_FIRST_STRIDE = 0.5
_FINE_CUTS = 2**14


def rounds(compiled: CompiledProblem) -> int:
    """How many snapshots to take. A mixture needs about one member for each binding inequality."""
    return min(120, max(30, 3 * len(compiled.limits)))


class ColumnGeneration(Solver):
    def __init__(self, compiled: CompiledProblem, labels: Labels, step_size: float | None = None) -> None:
        super().__init__(compiled, labels)
        if not len(compiled.goal):
            raise DerandError(f"{compiled.problem.objective} is not linear. Use the solver 'frank_wolfe'.")
        self.step_size = 0.5 if step_size is None else step_size
        if not 0 < self.step_size <= 1:
            raise DerandError(
                "The lp solver's step_size is a share of the way to the duals: above 0, at most 1."
            )
        self.multipliers[: len(compiled.goal)] = 1 / len(compiled.goal)
        self._near: Tensor | None = None  # the terms at which a curved problem is priced
        # Searches run on the CPU, where a weighted count is the same every time.
        self._cpu_labels = labels.map(Tensor.cpu)
        self._cell = compiled.cells(labels).cpu()
        self._weighs_classes = _weighs_classes(compiled, self.row_counts)
        # Rates of two labels and nothing else are best served by a threshold on the label's probability.
        sees_only_labels = compiled.output.is_one_label and compiled.cells.count == 2
        self._needs_only_a_cut = sees_only_labels and not compiled.has_fixed_costs
        self._descends_plain_loss = self._needs_only_a_cut and self._is_one_sided()
        # About the multiplier at which a constraint on the smallest class doubles that class's weight.
        rows = self.row_counts[:, ROWS]
        self._least_weights = rows[rows > 0].min() / compiled.cells.rows_in(self.row_counts)
        self._set_costs()

    def interval(self, steps: float, steps_per_epoch: float) -> float:
        return min(steps / rounds(self.compiled), max(25, steps_per_epoch))

    def start(self) -> Snapshots:
        snapshots = super().start()
        snapshots.add(CONSTANT, *constants(self.compiled, self.labels))
        return snapshots

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor:
        output = self.compiled.output
        if self._descends_plain_loss:
            return surrogates.plain(output, scores, labels) if own_loss is None else own_loss
        table = self._costs if own_loss is None else self._limit_costs
        costs = surrogates.weighted(of_rows(table, self.compiled.cells(labels)), labels)
        if output.kind == "multiclass":  # each cell's largest cost is zero, but not that of their sum
            costs = costs - costs.amax(1, keepdim=True)
        if output.kind == "regression":
            surrogate = surrogates.soft_bins(scores, labels.y, costs, self.edges)
        elif output.classes > 2 and len(self.compiled.limits) and not self._weighs_classes:
            # Costs flatten log loss's target, and unlike two classes there is no threshold search to mend it.
            surrogate = surrogates.expected_cost(scores, costs)
            if own_loss is None:
                own_loss = _PLAIN_SHARE * surrogates.plain(output, scores, labels)
        else:
            surrogate = surrogates.logistic(output, scores, costs)
        return surrogate if own_loss is None else surrogate + self._own_share * own_loss

    def observe(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        super().observe(step, scores, snapshots)
        compiled = self.compiled
        if compiled.output.kind == "binary":
            # Log loss finds a good ranking; the thresholds that are best for the true costs are searched for.
            costs = self._price(self.multipliers)
            weight = self._cpu_labels.weight
            cuts = (Cuts(head, self._cell, compiled.cells.count, weight) for head in scores.cpu().T)
            edges, accepted = zip(*map(Cuts.cheapest, cuts, costs.T), strict=True)
            table = torch.stack([*accepted, self.row_counts[:, ROWS]], dim=1)
            snapshots.add(step, -torch.stack(edges)[None], compiled.terms(table)[None])
        elif compiled.output.classes == 2 and not compiled.has_fixed_costs:
            self._cut_two_logits(step, scores.cpu(), snapshots)
        elif self._weighs_classes:
            self._shift_classes(step, scores, snapshots)
        if self._needs_only_a_cut:
            self._cut_within_limits(step, scores.cpu(), snapshots)
        if not compiled.has_fixed_costs:
            mixture = priced_mixture(compiled, snapshots.terms, penalty=PENALTY * compiled.goal_size)
            self._near = mixture.weights @ snapshots.terms
            if self._is_stalled(mixture, snapshots.source == step):
                self.multipliers[len(compiled.goal) :] = 0  # the way back to the duals passes new members
            else:
                self.multipliers = self.multipliers.lerp(mixture.multipliers, self.step_size)
            self._set_costs()

    def _cut_two_logits(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        """Their difference is one score, and gets its best threshold as that does."""
        compiled = self.compiled
        costs = self._price(self.multipliers)
        cuts = Cuts(scores.diff()[:, 0], self._cell, compiled.cells.count, self._cpu_labels.weight)
        edge, _ = cuts.cheapest(costs.diff()[:, 0])
        offsets = torch.stack([torch.zeros_like(edge), -edge])[None]
        snapshots.add(step, offsets, measure(compiled, scores, offsets, self._cpu_labels))

    def _cut_within_limits(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        """Offer the network with the best threshold that meets the limits, or comes closest."""
        compiled = self.compiled
        width = scores.shape[1]
        margin = scores if width == 1 else scores.diff()
        cuts = Cuts(margin[:, 0], self._cell, 2, self._cpu_labels.weight, _FINE_CUTS)
        rows = self.row_counts[:, ROWS].expand_as(cuts.accepted)
        events = [rows - cuts.accepted, cuts.accepted][-width:]
        terms = compiled.terms(torch.stack([*events, rows], dim=-1))
        excess = compiled.violation(terms).clamp(min=0)
        best = torch.where(excess == excess.min(), compiled.loss(terms), torch.inf).argmin()
        snapshots.add(step, pad(-cuts.edges[best].view(1, 1), (width - 1, 0)), terms[best][None])

    def _is_one_sided(self) -> bool:
        """Whether a constant is best for the objective, as for recall, whose costs then teach no ranking."""
        costs = price(self.compiled, self.multipliers, self.row_counts)
        of_accepting = costs if costs.shape[1] == 1 else costs.diff()
        return bool(of_accepting.prod() >= 0)

    def _shift_classes(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        """Offer the network with offsets too, as a binary one is offered with its best threshold.

        Weighing a class more raises its logit by the weight's log. So the multipliers can go on moving on
        these scores, without waiting for the network. Each step shrinks when its constraint changes sides.
        """
        compiled = self.compiled
        goal = len(compiled.goal)
        trained_for = self._log_weights(self.multipliers)
        multipliers = self.multipliers.clone()
        stride = torch.full_like(multipliers[goal:], _FIRST_STRIDE)
        earlier = torch.zeros_like(stride)
        terms = snapshots.terms[-1:]
        for round_ in range(_SHIFTS):
            side = compiled.limits(terms[0]).sign()
            stride *= torch.where(side * earlier < 0, 0.5, 1.0)
            earlier = side
            moved = (multipliers[goal:] + self._least_weights) * (side * stride).exp() - self._least_weights
            multipliers[goal:] = moved.clamp(0, PENALTY * compiled.goal_size)
            offsets = (self._log_weights(multipliers) - trained_for)[None]
            terms = measure(compiled, scores, offsets, self.labels)
            if round_ >= _SHIFTS - _KEPT_SHIFTS:
                snapshots.add(step, offsets, terms)

    def _log_weights(self, multipliers: Tensor) -> Tensor:
        return _class_weights(self.compiled, multipliers, self.row_counts).clamp(min=1e-9).log()

    def _is_stalled(self, mixture: Mixture, newest: Tensor) -> bool:
        """Whether the multipliers have reached the duals, yet gave nothing that a feasible mixture uses.

        The surrogate can miss the better members that large duals point to. Staying would repeat that miss.
        """
        own, duals = (each[len(self.compiled.goal) :] for each in (self.multipliers, mixture.multipliers))
        arrived = (own - duals).abs().sum() < _NEAR * duals.sum()
        return bool(arrived and mixture.slack <= 0 and not mixture.weights[newest].any())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"near": self._near} if len(self.compiled.curved_rates) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._near = None if state.get("near") is None else state["near"].cpu()
        self._set_costs()

    def _price(self, multipliers: Tensor) -> Tensor:
        return price(self.compiled, multipliers, self.row_counts, self._near)

    def _set_costs(self) -> None:
        """Scale the loss to the size of an ordinary one, so that any optimizer's settings still suit it."""
        of_limits = self.multipliers.clone()
        of_limits[: len(self.compiled.goal)] = 0
        (costs, mass) = self._row_costs(self.multipliers)
        (limit_costs, limit_mass) = self._row_costs(of_limits)
        self._own_share = 1 / (1 + limit_mass)
        self._costs = (costs / max(mass, 1e-12)).float().to(self.device)
        self._limit_costs = (limit_costs * self._own_share).float().to(self.device)

    def _row_costs(self, multipliers: Tensor) -> tuple[Tensor, float]:
        costs = self._price(multipliers)
        rows = self.row_counts[:, ROWS]
        if self.compiled.output.kind == "multiclass":
            costs = costs - costs.amax(1, keepdim=True)
        return costs, (costs.abs().sum(1) @ rows / self.compiled.cells.rows_in(self.row_counts)).item()


def _weighs_classes(compiled: CompiledProblem, row_counts: Tensor) -> bool:
    """Whether the constraints only make a right answer worth more, as floors on the classes' recalls do.

    Log loss with class weights is then exactly the Lagrangian's surrogate.
    """
    if compiled.output.classes <= 2 or not len(compiled.limits):
        return False
    right = torch.nn.functional.one_hot(compiled.cells.y, compiled.output.width).bool()
    only_goal = (torch.arange(len(compiled.goal) + len(compiled.limits)) < len(compiled.goal)).double()
    uneven = torch.rand(len(only_goal), generator=torch.Generator().manual_seed(0))  # so that none cancel
    for multipliers in (only_goal, (1 - only_goal) * uneven):
        costs = price(compiled, multipliers, row_counts)
        if ((costs.amax(1, keepdim=True) - costs)[~right] > 1e-9).any():
            return False
    return True


def _class_weights(compiled: CompiledProblem, multipliers: Tensor, row_counts: Tensor) -> Tensor:
    """What the right answer saves on an average row of each class."""
    costs = price(compiled, multipliers, row_counts)
    rows = row_counts[:, ROWS]
    saved = rows @ (costs.amax(1, keepdim=True) - costs)
    return saved / compiled.cells.y.bincount(rows).clamp(min=1e-300)


def lagrangian(compiled: CompiledProblem, multipliers: Tensor, near: Tensor | None) -> Tensor:
    """Its weight on each term, for models whose terms are `near` these."""
    terms = 2 * len(compiled.rates) + 1
    goal, limits = compiled.tangent(near)
    of_goal, of_limits = multipliers.split([len(goal), len(limits)])
    return goal.combine(of_goal, terms) + limits.combine(of_limits, terms)


def price(
    compiled: CompiledProblem, multipliers: Tensor, row_counts: Tensor, near: Tensor | None = None
) -> Tensor:
    """What each event of one row adds to the Lagrangian, times the number of rows: `[cells, events]`."""
    return compiled.costs(lagrangian(compiled, multipliers, near), row_counts)[:, :ROWS]
