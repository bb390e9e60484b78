"""A problem made concrete for one dataset: rates as matrices over a table of counts.

A *table* `[..., cells, events + 1]` holds, for each cell, how often each event happened and how many rows
there are. An event is a head's positive decision, a decided class, or in regression the squared error and
passing each bin edge. A mixture's table is the same mixture of its members' tables.

A *terms* vector `[..., 2·rates + 1]` holds the numerators, the denominators and a one, scaled so that a
denominator is one unless it depends on the decisions. So forms are linear in it, even a bound on precision.
Any other form with such a ratio is *curved*, as is a class mean, and solvers take its `tangent`.
"""

import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.output import Output
from derand_torch.rates import ratios
from derand_torch.rates.cells import ROWS, column, partitions_for, tally
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.counting import cells_of, columns_in, count_events, count_matrix, edges_of, events_of
from derand_torch.rates.expressions import Basic, spell
from derand_torch.rates.groups import groups_of, require_enough
from derand_torch.rates.inequalities import Inequalities, inequalities
from derand_torch.rates.labels import GROUP, Labels, check_labels
from derand_torch.rates.linear_forms import LinearForms, largest
from derand_torch.rates.problem import Problem, columns_of, output_of, rates_of
from derand_torch.rates.ratio_limits import ratio_limit
from derand_torch.rates.strata import Strata

_ROUNDING = 1e-8  # a violation below this comes from the arithmetic, not from any row


class Counts(NamedTuple):
    """Each is `[..., rates]`."""

    above: Tensor  # the numerator
    below: Tensor  # the denominator
    perfect: Tensor  # the denominator if every decision were right, which depends on no model


@dataclass(frozen=True)
class Figures:
    """One model on one set of rows. A rate with no rows is NaN, and is left out of the maxima."""

    objective: float
    violation: float
    disparity: float
    excess: Tensor  # [constraints]
    rates: Tensor  # [rates]
    ratios: Tensor  # [constraints]


class CompiledProblem:
    """`labels` tell which groups exist; only `min_group` and group probabilities need all rows.

    Attributes:
        rates: The basic rates, in the order of every `[rates]` axis.
        goal: Forms whose largest is to be minimised. Empty for a `ClassMean` without constraints.
        limits: Forms that must all be at most zero; `owner` gives each one's constraint.
        matrix: Sparse; it takes a flat table to its `counts`.
        absent: Marks the rates that `leaving_out` has taken out of the goal and the limits.
        curved_rates: The rates in which forms are curved.
        bending_terms: For each of those, the term whose change makes a tangent inexact.
        ratio_limits: By their index, the constraints that read as a bound on a ratio of two rates.
        stated: The `limits` that the user wrote. The rest keep the denominators of ratios above zero.
    """

    def __init__(self, problem: Problem, output: Output, labels: Labels) -> None:
        self.problem = problem
        self.output = output
        limits = enumerate(map(ratio_limit, problem.constraints))
        self.ratio_limits = {index: limit for index, limit in limits if limit}
        self.edges = edges_of(problem)
        picked, compared, references = columns_of(problem)
        for name in (*picked, *references):
            column(labels, name)
        check_labels(labels, output, references)
        levels = problem.levels
        self.events = count_events(output, self.edges)
        classes = levels.get("label", range(output.classes))
        if output.kind != "regression" and len(classes) != output.classes:
            raise DerandError(
                f"The levels name {len(classes)} classes, but the scores stand for {output.classes}. "
                "Give one score for each class."
            )
        self.classes = classes
        self.groups = {name: groups_of(problem, name, labels) for name in compared}
        groups = {name: list(each.compared) for name, each in self.groups.items()}
        self._adopt(inequalities(problem, groups, classes))
        self.absent = torch.zeros(len(self.rates), dtype=torch.bool)
        self.strata = None if labels.group_probabilities is None else Strata.of(labels)
        self._set_counting(partitions_for(map(columns_in, self.rates)))

    @staticmethod
    def of(problem: Problem, width: int, labels: Labels) -> "CompiledProblem":
        """For a model with `width` scores a row that is to be measured on rows like `labels`."""
        output = output_of(problem, width)
        if output.kind == "regression":
            output = replace(output, bounded=bool(((labels.y >= 0) & (labels.y <= 1)).all()))
        return CompiledProblem(problem, output, labels)

    def fitted_to(self, labels: Labels) -> "CompiledProblem":
        """The problem as far as these training rows define it. A gap skips a group without rows for it."""
        if labels.weight is not None and not labels.weight.any():
            raise DerandError(
                "sample_weight is 0 in every training row, from row 0 on. Give some a weight above 0."
            )
        for name, groups in self.groups.items():
            require_enough(self.problem, name, groups)
        absent = self.counts(self.row_counts(labels)).perfect <= 0
        if not absent.any():
            return self
        undefined = [rate for rate, missing in zip(self.rates, absent.tolist(), strict=True) if missing]
        fitted = self.leaving_out(absent)
        written = set(rates_of(self.problem))
        required = undefined if not len(fitted.goal) else [rate for rate in undefined if rate in written]
        if required:
            raise DerandError(
                f"{_undefined(required[0])}. Add such rows, or constrain a rate that these rows have."
            )
        more = f"; and {len(undefined) - 3} more" if undefined[3:] else ""
        message = f"{'; '.join(map(_undefined, undefined[:3]))}{more}. Training leaves such rates out."
        warnings.warn(message, DerandWarning, stacklevel=2)
        return fitted

    def leaving_out(self, absent: Tensor) -> "CompiledProblem":
        reduced = copy(self)
        reduced.absent = absent
        reduced._adopt(self.linear.without(absent))
        return reduced

    def rewritten(self, linear: Inequalities, absent: Tensor) -> "CompiledProblem":
        """The same problem and output, over other rates."""
        other = copy(self)
        other._adopt(linear)
        other.absent = absent
        other._set_counting(self.cells.partitions)
        return other

    def by_weighting(self) -> "CompiledProblem":
        """With the other estimator for group probabilities. The cells stay the same."""
        other = copy(self)
        other.strata = self.strata and self.strata.by_weighting()
        other._set_counting(self.cells.partitions)
        return other

    @property
    def estimated(self) -> Tensor:
        """Marks the rates that rest on group probabilities."""
        return torch.tensor([bool(self.strata) and GROUP in dict(rate.where) for rate in self.rates])

    def _set_counting(self, partitions: Sequence[Sequence[str]]) -> None:
        levels = self.problem.levels
        self.cells = cells_of(self.rates, self.output.classes, levels, partitions, self.strata)
        self.matrix = count_matrix(self.rates, self.cells, self.output, self.edges, levels)
        self._transposed = self.matrix.t().coalesce()

    def _adopt(self, linear: Inequalities) -> None:
        self.linear = linear
        self.rates = linear.rates
        self.class_rates = linear.class_rates
        self.goal = linear.goal
        self.limits = linear.limits
        self.owner = linear.owner
        self.stated = linear.stated
        self._ratio = torch.tensor([rate.definition.ratio for rate in self.rates])
        self._has_curved_mean = len(self.goal) == 1 and bool(self.class_rates)
        of_ratios = ratios.curved_rates([self.goal, self.limits], self._ratio)
        of_mean = torch.tensor(self.class_rates if self._has_curved_mean else [], dtype=torch.long)
        self.curved_rates = torch.cat([of_ratios, of_mean])
        self.bending_terms = torch.cat([of_ratios + len(self.rates), of_mean])

    def table(self, decisions: Tensor, labels: Labels) -> Tensor:
        """Count decisions `[rows, models, ...]` into `[models, cells, events + 1]`, on their device."""
        events = events_of(self.output, self.edges, decisions, labels.y)
        return tally(events, self.cells(labels), self.cells.count, labels.weight)

    def row_counts(self, labels: Labels) -> Tensor:
        """A table that holds only the numbers of rows."""
        nothing = torch.zeros(len(labels), 1, 0, dtype=torch.float64, device=labels.y.device)
        rows = tally(nothing, self.cells(labels), self.cells.count, labels.weight)[0].cpu()
        return pad(rows, (self.events, 0))

    def effective_rows(self, labels: Labels) -> Tensor:
        """How many rows of equal weight and known group each rate's are worth, by Kish's rule."""
        weight = torch.ones_like(labels.y, dtype=torch.float64) if labels.weight is None else labels.weight
        total, squares = (
            self.row_counts(replace(labels, weight=labels.times * each)) for each in (weight, weight**2)
        )
        spread = torch.sparse.mm(self.matrix**2, squares.reshape(-1, 1))[2 * len(self.rates) :, 0]
        return self.counts(total).perfect.clamp(min=0).square() / spread

    def counts(self, table: Tensor) -> Counts:
        flat = table.cpu().reshape(-1, self.matrix.shape[1])
        counts = torch.sparse.mm(self.matrix, flat.T).T
        return Counts(*counts.reshape(*table.shape[:-2], 3, -1).unbind(-2))

    def terms(self, table: Tensor, whole: Tensor | None = None) -> Tensor:
        """With `whole`, the share that the rows in `table` add to the terms of that larger table."""
        above, below, scale = self.counts(table)
        rows = self.cells.rows_in(table)[..., None].cpu()
        if whole is not None:
            scale = self.counts(whole).perfect
        scale = scale.masked_fill(self.absent, 1.0)
        return torch.cat(
            [above / scale, below / scale, rows / (rows if whole is None else self.cells.rows_in(whole))], -1
        )

    def costs(self, weights: Tensor, row_counts: Tensor) -> Tensor:
        """What one row adds to `weights` · terms, times the rows, in each of its cells: `[cells, E + 1]`."""
        scale = self.counts(row_counts).perfect.masked_fill(self.absent, 1.0)
        per_count = pad((weights[:-1].view(2, -1) / scale).flatten(), (0, len(scale)))
        costs = torch.sparse.mm(self._transposed, per_count[:, None]).view_as(row_counts)
        costs *= self.cells.rows_in(row_counts)
        costs[:, ROWS] += weights[-1] / len(self.cells.partitions)
        return costs

    @property
    def has_fixed_costs(self) -> bool:
        """Whether it is one linear objective alone, so that there are no prices to search for."""
        return len(self.goal) + len(self.limits) <= 1 and not len(self.curved_rates)

    @property
    def term_sizes(self) -> Tensor:
        """The scale of each term. All are 1, except for costs, which come in the user's own units."""
        return torch.tensor([rate.largest for rate in self.rates] + [1.0] * (len(self.rates) + 1)).double()

    @property
    def goal_size(self) -> float:
        """The scale of the objective, in the same sense."""
        sizes = self.term_sizes[self.goal.index][self.goal.index >= 0]
        return sizes.max().item() if len(sizes) else 1.0

    def values(self, terms: Tensor) -> Tensor:
        """The rates `[..., rates]`."""
        return terms[..., : len(self.rates)] / terms[..., len(self.rates) : -1]

    def excess(self, terms: Tensor, forms: Tensor | None = None) -> Tensor:
        """By how much each of the `limits`, or those at `forms`, is exceeded, in the units of its rates."""
        return (self.limits if forms is None else self.limits[forms])(self._plain(terms))

    def loss(self, terms: Tensor) -> Tensor:
        """The objective, with its sign set so that lower is better."""
        if isinstance(mean := self.problem.objective, ClassMean):
            return -MEANS[mean.name](self.values(terms)[..., self.class_rates])
        return largest(self.goal.peaks(self._plain(terms) if len(self.curved_rates) else terms))

    def tangent(self, terms: Tensor | None) -> tuple[LinearForms, LinearForms]:
        """The goal and the limits, as they are near `terms`; with None, near a middling model."""
        if not len(self.curved_rates):
            return self.goal, self.limits
        near = ratios.middling(len(self.rates)) if terms is None else terms
        goal = ratios.tangent(self.goal, self._ratio, near)
        if self._has_curved_mean and isinstance(mean := self.problem.objective, ClassMean):
            slopes = mean.gradient(near[self.class_rates])
            goal = LinearForms(torch.tensor([self.class_rates]), -slopes[None])
        return goal, ratios.tangent(self.limits, self._ratio, near)

    def violation(self, terms: Tensor) -> Tensor:
        """The largest excess; zero for a problem without constraints."""
        if not len(self.limits):
            return terms.new_zeros(terms.shape[:-1])
        return _rounded(largest(self._peaks(terms)[0]))

    def best_alone(self, terms: Tensor) -> int:
        """The best member that meets the constraints by itself or, failing that, the closest."""
        violations = self.violation(terms).clamp(min=0)
        return int(torch.where(violations == violations.min(), self.loss(terms), torch.inf).argmin())

    def distance(self, terms: Tensor) -> Tensor:
        """The root of the squared excesses' sum. Unlike the violation, it falls whichever limit is eased."""
        return self.limits.squared_excess(self._plain(terms)).sqrt()

    def excess_by_constraint(self, terms: Tensor) -> Tensor:
        """`[..., constraints]`; NaN for one whose rates have no rows."""
        peaks, owner = self._peaks(terms)
        peaks = peaks.nan_to_num(-torch.inf, neginf=-torch.inf)
        worst = terms.new_full((*terms.shape[:-1], len(self.problem.constraints)), -torch.inf)
        worst = worst.scatter_reduce(-1, owner.expand_as(peaks), peaks, "amax")
        return _rounded(torch.where(worst.isinf(), torch.nan, worst))

    def ratio_by_constraint(self, terms: Tensor) -> Tensor:
        """`[..., constraints]`; NaN but for those in `ratio_limits`."""
        rates = self.values(terms)
        found = rates.new_full((*terms.shape[:-1], len(self.problem.constraints)), torch.nan)
        for index, limit in self.ratio_limits.items():
            lowered, raised = self.stated_by(index).sides()
            if len(lowered):
                least = -largest(-rates[..., raised] / rates[..., lowered])
                found[..., index] = least if limit.relation == ">=" else 1 / least
        return found

    def figures(self, terms: Tensor) -> Figures:
        rates = self.values(terms)
        excess = self.excess_by_constraint(terms)
        gaps = self.linear.differences(pad(rates, (0, 1), value=1.0)).abs()
        return Figures(
            objective=self.loss(terms).item() * (-1 if self.problem.maximize else 1),
            violation=largest(excess).item() if len(self.limits) else 0.0,
            disparity=largest(gaps).item() if len(gaps) else torch.nan,
            excess=excess,
            rates=rates,
            ratios=self.ratio_by_constraint(terms),
        )

    def miss(self, figures: Figures, constraint: int, digits: int) -> str:
        """How far a constraint is exceeded, in words that follow "exceeded"."""
        if limit := self.ratio_limits.get(constraint):
            return f"with a ratio of {figures.ratios[constraint]:.{digits}f}, not {limit}"
        return f"by {figures.excess[constraint]:.{digits}f}"

    def stated_by(self, constraint: int) -> LinearForms:
        return self.limits[self.stated][self.owner[self.stated] == constraint]

    def require_rows(self, row_counts: Tensor, rows: str) -> None:
        missing = (self.counts(row_counts).perfect == 0) & ~self.absent
        if missing.any():
            rate = self.rates[int(missing.nonzero()[0])]
            raise DerandError(f"{_undefined(rate, rows)}. Add such rows, or use a rate that they have.")

    def _peaks(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Excesses among which is each constraint's largest, and their constraints."""
        places = self.limits.peak_places
        is_stated = places < self.stated.stop
        return self.limits.peaks(self._plain(terms))[..., is_stated], self.owner[places[is_stated]]

    def _plain(self, terms: Tensor) -> Tensor:
        """Terms whose denominators are one. A ratio of no accepted rows counts as missed, not as unknown."""
        rates = self.values(terms)
        below = terms[..., len(self.rates) : -1]
        rates = torch.where(self._ratio & (below <= 0), 0.0, rates)
        return torch.cat([rates, terms.new_ones(*terms.shape[:-1], len(self.rates) + 1)], -1)


def _undefined(rate: Basic, rows: str = "training") -> str:
    where = " and ".join(f"{name}={spell(value)}" for name, value in rate.where)
    return (
        f"{rate} is undefined: the {rows} rows{where and f' with {where}'} include no {rate.definition.needs}"
    )


def _rounded(excess: Tensor) -> Tensor:
    return torch.where((excess > 0) & (excess < _ROUNDING), 0.0, excess)
