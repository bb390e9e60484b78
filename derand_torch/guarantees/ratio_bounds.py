"""Bounds on the ratio of two rates a / b: the factors f for which the rows prove or refute f·b − a ≤ 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.optimize import brentq

from derand_torch.guarantees.measured import Measured
from derand_torch.rates.linear_forms import LinearForms

_LARGEST = 1e4  # a ratio that may be larger has no bound
_PRECISION = 1e-7


class RatioBounds(NamedTuple):
    low: float
    high: float
    proven: float


def ratio_bounds(
    measured: Measured, forms: LinearForms, relation: str, level: float, tail: float
) -> RatioBounds:
    """For a ratio limit with these `forms`. They are the verdict's own tests, so they agree with it."""
    pairs = torch.stack(forms.sides(), dim=1)

    def at(factor: float) -> LinearForms:
        return LinearForms(pairs, torch.tensor([factor, -1.0], dtype=torch.float64).expand(len(pairs), 2))

    low = _crossing(lambda factor: measured.largest(at(factor), tail))
    high = _crossing(lambda factor: measured.least_largest(at(factor), tail))
    proven = _crossing(lambda factor: measured.largest(at(factor), level))
    if relation == "<=":
        return RatioBounds(_inverse(high), _inverse(low), _inverse(proven))
    # The lowest group's rate is never above the highest's.
    return RatioBounds(low, min(high, 1.0) if len(pairs) > 1 else high, proven)


def _crossing(rising: Callable[[float], float]) -> float:
    """The factor at which a bound passes zero."""
    if rising(1 / _LARGEST) >= 0:
        return 0.0
    for most in (2.0, _LARGEST):
        if rising(most) > 0:
            return brentq(rising, 1 / _LARGEST, most, xtol=_PRECISION)
    return math.inf


def _inverse(ratio: float) -> float:
    return 1 / ratio if ratio else math.inf
