"""One problem over two sets of rows at once: as stated on the training rows, and with margins on others."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import restricted
from derand_torch.rates.inequalities import Inequalities
from derand_torch.rates.labels import Labels
from derand_torch.rates.linear_forms import LinearForms

_HELD_OUT = "is held out"  # a column that no user's rate can clash with, short of quoting this very name


def stacked(train: Labels, held_out: Labels) -> Labels:
    """Both sets of rows in turn, marked so that `with_margins` can tell them apart."""
    weighted = train.weight is not None or held_out.weight is not None

    def marked(labels: Labels, mark: int) -> Labels:
        columns = {name: labels.attributes[name] for name in train.attributes}
        columns[_HELD_OUT] = torch.full_like(labels.y, mark, dtype=torch.long)
        ones = torch.ones_like(labels.y, dtype=torch.float64)
        return replace(
            labels, attributes=columns, weight=ones if weighted and labels.weight is None else labels.weight
        )

    return Labels.join([marked(train, 0), marked(held_out, 1)])


def twice(compiled: CompiledProblem, pooled: bool) -> CompiledProblem:
    """Every rate on the training rows, and then on the held-out rows or, if `pooled`, on all rows.

    The goal is on the second. The stated limits are those on the first, then those on the second.
    """
    count = len(compiled.rates)
    first = [restricted(rate, {_HELD_OUT: 0}) for rate in compiled.rates]
    second = [rate if pooled else restricted(rate, {_HELD_OUT: 1}) for rate in compiled.rates]

    def moved(forms: LinearForms, shift: int) -> LinearForms:
        is_denominator = forms.index >= count
        return LinearForms(
            torch.where(forms.index < 0, -1, forms.index + shift + count * is_denominator), forms.weight
        )

    stated = compiled.stated
    guards = slice(stated.stop, None)
    limits = [
        moved(compiled.limits[stated], 0),
        moved(compiled.limits[stated], count),
        moved(compiled.limits[guards], 0),
    ]
    linear = Inequalities(
        first + second,
        class_rates=[],
        goal=moved(compiled.goal, count),
        limits=LinearForms(
            torch.cat([each.index for each in limits]), torch.cat([each.weight for each in limits])
        ),
        owner=torch.cat([compiled.owner[stated], compiled.owner]),
        stated=slice(2 * stated.stop),
        pairs=compiled.linear.pairs,
    )
    return compiled.rewritten(linear, compiled.absent.repeat(2))


def second_half(doubled: CompiledProblem) -> slice:
    """The limits of a problem from `twice` that take margins."""
    return slice(doubled.stated.stop // 2, doubled.stated.stop)


def with_margins(doubled: CompiledProblem, margins: Tensor) -> CompiledProblem:
    """The `second_half` must be met by `margins`, in the units of their rates."""
    limits = doubled.limits
    # A ratio's form is multiplied through by its denominator, so its margin is too.
    denominator = torch.where(limits.index >= len(doubled.rates), limits.index, -1).amax(1, keepdim=True)
    extra = torch.zeros(len(limits), 1, dtype=torch.float64)
    extra[second_half(doubled), 0] = margins
    tightened = copy(doubled)
    tightened.limits = LinearForms(
        torch.cat([limits.index, denominator], 1), torch.cat([limits.weight, extra], 1)
    )
    return tightened
