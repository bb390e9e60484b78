"""Writes rates as one sparse matrix over a table of counts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.output import Output
from derand_torch.rates.basic import Case, RegressionCase
from derand_torch.rates.cells import Cells
from derand_torch.rates.expressions import Basic
from derand_torch.rates.labels import GROUP
from derand_torch.rates.levels import Levels, code_of
from derand_torch.rates.problem import Problem, rates_of
from derand_torch.rates.strata import Strata


def columns_in(rate: Basic) -> list[str]:
    return [name for name, _ in rate.where] + ([] if rate.reference is None else [rate.reference])


def cells_of(
    rates: Sequence[Basic],
    classes: int,
    levels: Levels,
    partitions: Sequence[Sequence[str]],
    strata: Strata | None,
) -> Cells:
    """The coarsest cells that tell apart the rows that `rates` do. A column in no partition joins all."""
    named: dict[str, set[int]] = {}
    for rate in rates:
        if rate.reference is not None:
            named.setdefault(rate.reference, set()).update(range(classes))
        for name, value in rate.where:
            named.setdefault(name, set()).add(code_of(levels, name, value))
    strata = strata if GROUP in named else None
    if strata:
        named[GROUP] = set(range(len(strata.means)))
    further = set(named).difference(*partitions)
    columns = [[name for name in named if name in own or name in further] for own in partitions]
    return Cells(classes, {name: sorted(codes) for name, codes in named.items()}, columns, strata)


def count_matrix(
    rates: Sequence[Basic], cells: Cells, output: Output, edges: tuple[float, ...], levels: Levels
) -> Tensor:
    """Maps a flattened table to all numerators, all denominators, and those under perfect decisions."""
    columns = count_events(output, edges) + 1
    indices = []
    values = []
    for number, rate in enumerate(rates):
        home, values_of = cells.values_in(cells.home(columns_in(rate)))
        membership = torch.ones(len(home), dtype=torch.float64)
        for name, value in rate.where:
            code = code_of(levels, name, value)
            strata = cells.strata if name == GROUP else None
            membership *= strata.membership(values_of[name], code) if strata else values_of[name] == code
        inside = membership != 0
        chosen = home[inside]
        if rate.definition.regression:
            above, below = rate.definition.count(RegressionCase(edges), *rate.arguments)
            weights = torch.stack([above, below, below])[:, None].expand(-1, len(chosen), -1)
        else:
            y = cells.y[chosen]
            reference = y if rate.reference is None else values_of[rate.reference][inside]
            weights = _class_weights(rate, y[:, None], reference[:, None], output, levels)
        part, cell, event = weights.nonzero(as_tuple=True)
        indices.append(torch.stack([part * len(rates) + number, chosen[cell] * columns + event]))
        values.append(weights[part, cell, event] * membership[inside][cell])
    size = 3 * len(rates), cells.count * columns
    matrix = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), size, check_invariants=False)
    return matrix.coalesce()


def _class_weights(rate: Basic, y: Tensor, reference: Tensor, output: Output, levels: Levels) -> Tensor:
    """What each event, and then each row, adds to the rate's three counts: `[3, cells, events + 1]`."""
    classes = output.classes
    heads = output.width if output.kind == "binary" else 1
    if rate.definition.per_class and rate.label is None and classes > 2:
        raise DerandError(f"With {classes} classes, {rate} must name one, as in {replace(rate, label=0)}.")
    label = 1 if rate.label is None else code_of(levels, "label", rate.label)
    if label not in range(classes):
        raise DerandError(f"In {rate}, the label must be from 0 to {classes - 1}.")
    if rate.head not in range(heads) and (heads > 1 or rate.head is not None):
        raise DerandError(f"The model has {heads} head(s), so {rate} needs a head= from 0 to {heads - 1}.")
    case = Case(y, torch.arange(classes)[None], label, reference)
    above, below = (
        torch.as_tensor(part).double().expand(len(y), classes)
        for part in rate.definition.count(case, *rate.arguments)
    )
    by_decision = torch.stack([above, below, below.gather(1, y).expand_as(below)])
    # Counted against class 0, whose own count is what the other events leave of the rows.
    weights = torch.zeros(3, len(y), output.width + 1, dtype=torch.float64)
    first = 1 if output.kind == "multiclass" else rate.head or 0
    weights[..., first : first + classes - 1] = by_decision[..., 1:] - by_decision[..., :1]
    weights[..., -1] = by_decision[..., 0]
    return weights


def edges_of(problem: Problem) -> tuple[float, ...]:
    """The inner edges of the bins that a regression's rates name."""
    ends = (end for rate in rates_of(problem) if rate.definition.regression for end in rate.arguments)
    return tuple(sorted({float(end) for end in ends if 0 < float(end) < 1}))


def count_events(output: Output, edges: tuple[float, ...]) -> int:
    return 1 + len(edges) if output.kind == "regression" else output.width


def events_of(output: Output, edges: tuple[float, ...], decisions: Tensor, y: Tensor) -> Tensor:
    """Decisions `[rows, models, ...]` to events `[rows, models, E]`."""
    value = output.indicators(decisions)
    if output.kind != "regression":
        return value
    rounded = value.float()  # predictions are float32, so one of 0.7 must count as at the edge 0.7
    return torch.cat([(value - y[:, None, None]).square(), *((rounded >= e).double() for e in edges)], dim=2)
