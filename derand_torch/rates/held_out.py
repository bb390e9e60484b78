"""One problem over two sets of rows at once: as stated on the training rows, and with margins on others."""

from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import restricted
from derand_torch.rates.inequalities import Inequalities
from derand_torch.rates.labels import Labels
from derand_torch.rates.linear_forms import ONE, LinearForms

_HELD_OUT = "is held out"  # a column that no user's rate can clash with, short of quoting this very name


def stacked(*sets: Labels) -> Labels:
    """The sets of rows in turn, marked so that the problems below can tell them apart."""
    weighted = any(labels.weight is not None for labels in sets)

    def marked(mark: int, labels: Labels) -> Labels:
        columns = {name: labels.attributes[name] for name in sets[0].attributes}
        columns[_HELD_OUT] = torch.full_like(labels.y, mark, dtype=torch.long)
        ones = torch.ones_like(labels.y, dtype=torch.float64)
        return replace(
            labels, attributes=columns, weight=ones if weighted and labels.weight is None else labels.weight
        )

    return Labels.join([marked(*each) for each in enumerate(sets)])


def twice(compiled: CompiledProblem, pooled: bool) -> CompiledProblem:
    """Every rate on the training rows, and then on the held-out rows or, if `pooled`, on all rows.

    The goal is on the second. The stated limits are those on the first, then those on the second.
    """
    return _on_sets(compiled, [{_HELD_OUT: 0}, {} if pooled else {_HELD_OUT: 1}], compiled.stated)


def on_copies(compiled: CompiledProblem, copies: int, first: Tensor) -> CompiledProblem:
    """As `twice`, but with the goal on the last of the `copies`, and only `first` limits on the first."""
    return _on_sets(compiled, [{_HELD_OUT: mark} for mark in range(copies)], first, only_used=True)


def _on_sets(
    compiled: CompiledProblem, sets: list[dict[str, Any]], first: Tensor | slice, only_used: bool = False
) -> CompiledProblem:
    count = len(compiled.rates)
    guards = slice(compiled.stated.stop, None)
    parts = [(first, 0), (compiled.stated, 1), (guards, 0)]  # of the limits, each with its set
    forms = [(compiled.goal, len(sets) - 1), *((compiled.limits[rows], which) for rows, which in parts)]

    used = torch.full((len(sets), count), not only_used)
    for own, which in forms:
        used[which, own.index[own.index >= 0] % count] = True
    number = used.flatten().cumsum(0).view_as(used) - 1
    # By set, where each numerator, each denominator and the one have gone.
    places = torch.cat([number, number + used.sum(), torch.full((len(sets), 1), ONE)], dim=1)
    goal, *limits = (LinearForms(places[which][own.index], own.weight) for own, which in forms)
    linear = Inequalities(
        [restricted(compiled.rates[rate], sets[which]) for which, rate in used.nonzero().tolist()],
        class_rates=number[-1, compiled.class_rates].tolist(),
        goal=goal,
        limits=LinearForms.join(limits),
        owner=torch.cat([compiled.owner[rows] for rows, _ in parts]),
        stated=slice(len(limits[0]) + len(limits[1])),
        differences=LinearForms.of([]),
    )
    return compiled.rewritten(linear, compiled.absent.expand_as(used)[used])


def second_half(doubled: CompiledProblem) -> slice:
    """The limits of a problem from `twice` that take margins."""
    return slice(doubled.stated.stop // 2, doubled.stated.stop)


def with_margins(doubled: CompiledProblem, margins: Tensor) -> CompiledProblem:
    """The last stated limits, one for each, must be met by `margins`, in the units of their rates."""
    limits = doubled.limits
    # A ratio's form is multiplied through by its denominator, so its margin is too.
    denominator = torch.where(limits.index >= len(doubled.rates), limits.index, -1).amax(1, keepdim=True)
    extra = torch.zeros(len(limits), 1, dtype=torch.float64)
    extra[doubled.stated.stop - len(margins) : doubled.stated.stop, 0] = margins
    tightened = copy(doubled)
    tightened.limits = LinearForms(
        torch.cat([limits.index, denominator], 1), torch.cat([limits.weight, extra], 1)
    )
    return tightened
