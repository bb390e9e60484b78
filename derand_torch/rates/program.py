"""A problem made concrete for one dataset: rates as matrices over a table of counts.

A *table* `[..., cells, events + 1]` holds, for each cell, how often each event happened and how many rows
there are. An event is a head's positive decision, a decided class, or in regression the squared error and
passing each bin edge. A mixture's table is the same mixture of its members' tables.

A *terms* vector `[..., 2·rates + 1]` holds the numerators, the denominators and a one, scaled so that every
constraint is linear in it, even a bound on precision.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError, nearest
from derand_torch.kernels.output import Output
from derand_torch.rates.basic import Case, RegressionCase, tpr
from derand_torch.rates.cells import Cells, column, tally
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.expressions import Basic, Value, spell
from derand_torch.rates.labels import Labels, check_labels
from derand_torch.rates.pieces import Expander, Piece, Pieces, check_count
from derand_torch.rates.problem import Problem, columns_of

MAX_GROUPS = 256
_LEAST_ACCEPTED = 0.01  # of the positives: a precision bound may not be met by accepting nobody
_ROUNDING = 1e-8  # a violation below this comes from the arithmetic, not from any row


@dataclass(frozen=True)
class Figures:
    """One model on one set of rows. A rate with no rows is NaN, and is left out of the maxima."""

    objective: float
    violation: float
    disparity: float
    excess: Tensor  # [constraints]
    rates: Tensor  # [rates]


def edges_of(problem: Problem) -> tuple[float, ...]:
    ends = (end for rate in problem._leaves() if rate.definition.regression for end in rate.arguments)
    return tuple(sorted({float(end) for end in ends if 0 < float(end) < 1}))


def events_of(output: Output, edges: tuple[float, ...], decisions: Tensor, y: Tensor) -> Tensor:
    """Decisions `[rows, models, ...]` to events `[rows, models, E]`."""
    value = output.indicators(decisions)
    if output.kind != "regression":
        return value
    passed = value.float() >= torch.tensor(edges, device=value.device)
    return torch.cat([(value - y[:, None, None]).square(), passed.double()], dim=2)


class Program:
    """`labels` tell which groups exist; they need not be all rows.

    Attributes:
        rates: The basic rates, in the order of every `[rates]` axis.
        goal: Pieces whose largest is to be minimised. Empty for a `ClassMean`.
        limits: Pieces that must all be at most zero; `owner` gives each one's constraint.
    """

    def __init__(self, problem: Problem, output: Output, labels: Labels) -> None:
        self.problem, self.output, self.edges = problem, output, edges_of(problem)
        _, compared, references = columns_of(problem)
        check_labels(labels, output, references)
        classes: Any = problem.levels.get("label", range(output.classes))
        expander = Expander({name: self._groups(name, labels) for name in compared}, classes)
        if isinstance(problem.objective, ClassMean):
            goal, self.class_rates = [], [expander.number(tpr(label=label)) for label in classes]
        else:
            goal = expander.expand(problem.objective, -1.0 if problem.maximize else 1.0)
        limits: list[tuple[int, Piece]] = []
        for owner, constraint in enumerate(problem.constraints):
            limits += [(owner, piece) for piece in expander.expand(constraint.excess)]
            check_count(len(limits))
        self.rates = list(expander.index)
        self._ratio = torch.tensor([rate.definition.ratio for rate in self.rates])
        self._compile_pieces(goal, limits)

        named = {name: set(range(output.classes)) for name in references}
        for rate in self.rates:
            for name, value in rate.where:
                named.setdefault(name, set()).add(self._code(name, value))
        self.cells = Cells(output.classes, {name: sorted(codes) for name, codes in named.items()})
        self.events = 1 + len(self.edges) if output.kind == "regression" else output.width
        counts = [self._counts(rate) for rate in self.rates]
        self._matrix = torch.stack([count[part] for part in range(3) for count in counts]).coalesce()
        self._transposed = self._matrix.t().coalesce()

    @staticmethod
    def of(problem: Problem, width: int, labels: Labels) -> "Program":
        """For a model with `width` scores a row that is to be fitted to `labels`."""
        output = problem._output(width)
        if output.kind == "regression":
            output = replace(output, bounded=bool(((labels.y >= 0) & (labels.y <= 1)).all()))
        program = Program(problem, output, labels)
        program.require_rows(program.census(labels))
        return program

    def table(self, decisions: Tensor, labels: Labels) -> Tensor:
        """Count decisions `[rows, models, ...]` into `[models, cells, events + 1]`, on their device."""
        events = events_of(self.output, self.edges, decisions, labels.y)
        return tally(events, self.cells(labels), self.cells.count, labels.weight)

    def census(self, labels: Labels) -> Tensor:
        """A table that holds only the numbers of rows."""
        nothing = torch.zeros(len(labels), 1, self.events, dtype=torch.float64, device=labels.y.device)
        return tally(nothing, self.cells(labels), self.cells.count, labels.weight)[0].cpu()

    def counts(self, table: Tensor) -> tuple[Tensor, ...]:
        """Each rate's numerator, denominator, and denominator under perfect decisions: `[..., rates]`."""
        flat = table.cpu().reshape(-1, self._matrix.shape[1])
        return torch.sparse.mm(self._matrix, flat.T).T.reshape(*table.shape[:-2], 3, -1).unbind(-2)

    def terms(self, table: Tensor, whole: Tensor | None = None) -> Tensor:
        """With `whole`, the share that the rows in `table` add to the terms of that larger table."""
        above, below, scale = self.counts(table)
        rows = table[..., -1].sum(-1, keepdim=True).cpu()
        if whole is not None:
            scale = self.counts(whole)[2]
        return torch.cat(
            [above / scale, below / scale, rows / (rows if whole is None else whole[:, -1].sum())], -1
        )

    def costs(self, weights: Tensor, census: Tensor) -> Tensor:
        """What one row adds to `weights` · terms, times the number of rows: `[cells, events + 1]`."""
        scale = self.counts(census)[2]
        per_count = torch.cat([weights[:-1] / scale.repeat(2), torch.zeros_like(scale)])
        costs = torch.sparse.mm(self._transposed, per_count[:, None]).view_as(census) * census[:, -1].sum()
        costs[:, -1] += weights[-1]
        return costs

    def leverage(self, census: Tensor) -> Tensor:
        """The sum over terms of the square of what one event of one row adds: `[cells, events]`."""
        scale = self.counts(census)[2]
        per_count = torch.cat([scale.repeat(2) ** -2, torch.zeros_like(scale)])
        return torch.sparse.mm(self._transposed**2, per_count[:, None]).view_as(census)[:, :-1]

    def values(self, terms: Tensor) -> Tensor:
        """The rates `[..., rates]`."""
        return terms[..., : len(self.rates)] / terms[..., len(self.rates) : -1]

    def excess(self, terms: Tensor) -> Tensor:
        """By how much each piece of `limits` is exceeded, in the units of its rates."""
        return self.limits(self._plain(terms))

    def loss(self, terms: Tensor) -> Tensor:
        """The objective, with its sign set so that lower is better."""
        if isinstance(mean := self.problem.objective, ClassMean):
            return -MEANS[mean.name](self.values(terms)[..., self.class_rates])
        return self.goal(terms).amax(-1)

    def violation(self, terms: Tensor) -> Tensor:
        """The largest excess; zero for a problem without constraints."""
        if not len(self.limits):
            return terms.new_zeros(terms.shape[:-1])
        return _rounded(_largest(self.excess(terms)))

    def figures(self, terms: Tensor) -> Figures:
        rates, excess = self.values(terms), self.excess(terms)
        worst = torch.full((len(self.problem.constraints),), -torch.inf, dtype=torch.float64)
        worst = worst.scatter_reduce(
            0, self.owner[self.stated], excess[self.stated].nan_to_num(-torch.inf, neginf=-torch.inf), "amax"
        )
        gaps = (rates[self._pairs[:, 0]] - rates[self._pairs[:, 1]]).abs()
        return Figures(
            objective=self.loss(terms).item() * (-1 if self.problem.maximize else 1),
            violation=self.violation(terms).item(),
            disparity=_largest(gaps).item() if len(gaps) else torch.nan,
            excess=_rounded(torch.where(worst.isinf(), torch.nan, worst)),
            rates=rates,
        )

    def require_rows(self, census: Tensor, rows: str = "training") -> None:
        for rate, scale in zip(self.rates, self.counts(census)[2].tolist(), strict=True):
            if scale == 0:
                where = " and ".join(f"{name}={spell(value)}" for name, value in rate.where)
                raise DerandError(
                    f"{rate} is undefined: the {rows} rows{f' with {where}' if where else ''} include no "
                    f"{rate.definition.needs}. Merge or leave out that group, or use a rate that it has."
                )

    def _plain(self, terms: Tensor) -> Tensor:
        """Terms whose denominators are one. A ratio of no accepted rows counts as missed, not as unknown."""
        rates, below = self.values(terms), terms[..., len(self.rates) : -1]
        rates = torch.where(self._ratio & (below <= 0), 0.0, rates)
        return torch.cat([rates, terms.new_ones(*terms.shape[:-1], len(self.rates) + 1)], -1)

    def _compile_pieces(self, goal: list[Piece], limits: list[tuple[int, Piece]]) -> None:
        count, ratio = len(self.rates), self._ratio.tolist()
        if any(ratio[i] for weights, _ in goal for i in weights):
            raise DerandError("precision() and fscore() can be bounded, but cannot be the objective.")
        rows, guards, pairs = [], {}, []
        for owner, (weights, constant) in limits:
            constant_term = -1
            if ratios := [i for i in weights if ratio[i]]:
                if len(weights) > 1:
                    raise DerandError(
                        f"In {self.problem.constraints[owner]}: {self.rates[ratios[0]].definition.name}() can be "
                        "compared only with a number. Give each group a bound of its own."
                    )
                constant_term = count + ratios[0]  # cross-multiplied
                guards[constant_term] = owner
            rows.append(weights | {constant_term: constant})
            if len(weights) == 2 and min(weights.values()) < 0 < max(weights.values()):
                pairs.append(list(weights))
        self.goal = Pieces.of([weights | {-1: constant} for weights, constant in goal])
        self.limits = Pieces.of(rows + [{term: -1.0, -1: _LEAST_ACCEPTED} for term in guards])
        self.owner = torch.tensor([*(owner for owner, _ in limits), *guards.values()], dtype=torch.long)
        self.stated = slice(len(rows))  # the pieces that come from the constraints as written
        self._pairs = torch.tensor(pairs, dtype=torch.long).view(-1, 2)

    def _groups(self, name: str, labels: Labels) -> list[Value]:
        codes = column(labels, name).unique().tolist()
        groups = self.problem.levels.get(name) or [int(code) for code in codes]
        if len(groups) > MAX_GROUPS:
            raise DerandError(
                f"{name!r} has {len(groups):,} groups, and the limit is {MAX_GROUPS}. Merge some."
            )
        return list(groups)

    def _code(self, name: str, value: Value) -> int:
        """The number that stands for a value of a column: by name if the problem has names for it."""
        names = self.problem.levels.get(name)
        if names is None:
            if isinstance(value, str) or value != int(value):
                raise DerandError(
                    f"{name}={value!r} needs the column's names: Problem(levels={{{name!r}: [...]}})."
                )
            return int(value)
        text = value if isinstance(value, str) else spell(value)
        if text in names:
            return names.index(text)
        for code, known in enumerate(names):
            if known.casefold() == text.strip().casefold():
                return code
        if (
            isinstance(value, int)
            and 0 <= value < len(names)
            and not any(known[:1].isdigit() for known in names)
        ):
            return value
        raise DerandError(f"{name!r} has no value {value!r}. {nearest(value, names)}")

    def _counts(self, rate: Basic) -> list[Tensor]:
        """The three rows of `counts` for one rate, as sparse weights over a flattened table."""
        inside = torch.ones(self.cells.count, dtype=torch.bool)
        for name, value in rate.where:
            inside &= self.cells.values[name] == self._code(name, value)
        cells = inside.nonzero()[:, 0]
        if rate.definition.regression:
            above, below = rate.definition.count(RegressionCase(self.edges), *rate.arguments)
            weights = torch.stack([above, below, below])[:, None].expand(-1, len(cells), -1)
        else:
            weights = self._class_weights(rate, cells)
        index = (cells[:, None] * (self.events + 1) + torch.arange(self.events + 1)).flatten()
        size = (self.cells.count * (self.events + 1),)
        return [
            torch.sparse_coo_tensor(index[None, row != 0], row[row != 0], size, check_invariants=False)
            for row in weights.flatten(1)
        ]

    def _class_weights(self, rate: Basic, cells: Tensor) -> Tensor:
        classes, heads = self.output.classes, self.output.width if self.output.kind == "binary" else 1
        if rate.definition.per_class and rate.label is None and classes > 2:
            raise DerandError(
                f"With {classes} classes, {rate} must name one, as in {replace(rate, label=0)}."
            )
        label = 1 if rate.label is None else self._code("label", rate.label)
        if label not in range(classes):
            raise DerandError(f"In {rate}, the label must be from 0 to {classes - 1}.")
        if rate.head not in range(heads) and (heads > 1 or rate.head is not None):
            raise DerandError(
                f"The model has {heads} head(s), so {rate} needs a head= from 0 to {heads - 1}."
            )
        y = self.cells.y[cells, None]
        reference = y if rate.reference is None else self.cells.values[rate.reference][cells, None]
        case = Case(y, torch.arange(classes)[None], label, reference)
        above, below = (
            torch.as_tensor(part).double().expand(len(cells), classes)
            for part in rate.definition.count(case, *rate.arguments)
        )
        by_decision = torch.stack([above, below, below.gather(1, y).expand_as(below)])
        # Counted against class 0, whose own count is what the other events leave of the rows.
        weights = torch.zeros(3, len(cells), self.events + 1, dtype=torch.float64)
        first = 1 if self.output.kind == "multiclass" else rate.head or 0
        weights[..., first : first + classes - 1] = by_decision[..., 1:] - by_decision[..., :1]
        weights[..., -1] = by_decision[..., 0]
        return weights


def _largest(values: Tensor) -> Tensor:
    largest = torch.where(values.isnan(), -torch.inf, values).amax(-1)
    return torch.where(largest.isinf(), torch.nan, largest)


def _rounded(excess: Tensor) -> Tensor:
    return torch.where((excess > 0) & (excess < _ROUNDING), 0.0, excess)
