"""Forms with ratios such as precision, whose denominators depend on the decisions.

Near a model whose ratio is r = a₀ / b₀, the ratio a / b is about r + (a − r·b) / b₀, which is linear. That is
exact wherever the ratio or its denominator is unchanged, and otherwise off by the product of their changes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from derand_torch.rates.inequalities import LEAST_ACCEPTED
from derand_torch.rates.linear_forms import ONE, LinearForms

SMALLEST_DENOMINATOR = LEAST_ACCEPTED / 2  # of a tangent, whose slope would otherwise have no bound


def tangent(forms: LinearForms, is_ratio: Tensor, near: Tensor) -> LinearForms:
    """Linear in the terms, and with the values and slopes that `forms` have at the terms `near`."""
    count = len(is_ratio)
    curved = _curved(forms, is_ratio)
    below = near[count:-1].clamp(min=SMALLEST_DENOMINATOR)
    level = (near[:count] / near[count:-1]).nan_to_num(0.0)
    rate = forms.index * curved
    at_level = torch.where(curved, forms.weight * level[rate], 0.0)
    slope = torch.where(curved, forms.weight / below[rate], forms.weight)
    return LinearForms(
        torch.cat(
            [forms.index, torch.where(curved, rate + count, ONE), rate.new_full((len(rate), 1), ONE)], 1
        ),
        torch.cat([slope, -at_level / below[rate], at_level.sum(1, keepdim=True)], 1),
    )


def curved_rates(forms: Sequence[LinearForms], is_ratio: Tensor) -> Tensor:
    return torch.cat([each.index[_curved(each, is_ratio)] for each in forms]).unique()


def middling(rates: int) -> Tensor:
    """The terms of a model that accepts as many rows as it should, and whose every rate is a half."""
    return torch.tensor([0.5] * rates + [1.0] * (rates + 1), dtype=torch.float64)


def _curved(forms: LinearForms, is_ratio: Tensor) -> Tensor:
    """The entries that weigh a ratio, in forms that have not been multiplied through by its denominator."""
    count = len(is_ratio)
    of_terms = torch.cat([is_ratio, is_ratio.new_zeros(count + 1)])
    return of_terms[forms.index] & (forms.index < count).all(1, keepdim=True)
