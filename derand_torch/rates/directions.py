"""Which way a formula is better, and which way and how far it can be pushed."""

import math

from derand_torch.errors import DerandError
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.expressions import Abs, Basic, Extreme, Gap, Rate, Sum, Worst, unknown_rate

_DOWN = "bounded from above or minimised, but not pushed up"
_UP = "bounded from below or maximised, but not pushed down"


def better(rate: Rate) -> int:
    """+1 if higher is better, as for tpr() - fpr(); −1 if lower is; 0 if its parts are silent or differ."""
    match rate:
        case Basic():
            return rate.definition.better
        case ClassMean():
            return 1
        case Abs() | Gap():
            return -1
        case Worst():
            return better(rate.rate)
        case Extreme():
            pulls = {better(option) for option in rate.options}
        case Sum():
            pulls = {better(term) * (1 if weight > 0 else -1) for weight, term in rate.terms}
        case _:
            raise unknown_rate(rate)
    return sum(pulls)


def check_lowered(rate: Rate, weight: float = 1.0) -> None:
    """Refuse unless `weight`·`rate` is the largest of some sums of rates. Only that can be kept low."""
    match rate:
        case Basic():
            return
        case Sum():
            for factor, term in rate.terms:
                check_lowered(term, weight * factor)
            return
        case ClassMean():
            raise DerandError(f"{rate} can be the whole objective, but not part of a formula or constraint.")
        case Extreme():
            side = 1 if rate.is_largest else -1
        case _:
            side = -better(rate)
    if side * weight < 0:
        raise DerandError(f"{rate} can be {_DOWN if side > 0 else _UP}.")
    for option in rate.options if isinstance(rate, Extreme) else ():
        check_lowered(option, weight)


def span(rate: Rate) -> tuple[float, float]:
    """Two numbers between which `rate` lies for every model."""
    match rate:
        case Basic() if rate.definition.name != "squared_error":
            return 0.0, rate.largest
        case Abs():
            return 0.0, max(map(abs, span(rate.inner)))
        case Gap():
            low, high = span(rate.rate)
            return rate.factor * low - high, rate.factor * high - low
        case Worst():
            return span(rate.rate)
        case Extreme():
            lows, highs = zip(*map(span, rate.options), strict=True)
            pick = max if rate.is_largest else min
            return pick(lows), pick(highs)
        case Sum():
            ends = [sorted(weight * end for end in span(term)) for weight, term in rate.terms]
            return rate.constant + sum(low for low, _ in ends), rate.constant + sum(high for _, high in ends)
    return 0.0, math.inf
