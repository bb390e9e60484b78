"""Bounds on one rate by a multiple of another. They are solved as differences, but read as ratios."""

from collections.abc import Sequence
from typing import NamedTuple

from derand_torch.rates.expressions import Basic, Constraint, Gap, Sum, Value, spell


class RatioLimit(NamedTuple):
    """`rate` / `other` `relation` `limit`. For a gap, it is the lowest group's over the highest's."""

    rate: Basic
    other: Basic | Gap
    relation: str
    limit: float

    def in_words(self, classes: Sequence[Value]) -> str:
        """The ratio, with the outcome that it is about."""
        if not isinstance(self.other, Gap):
            return f"the ratio {self.rate} / {self.other}"
        measure = str(self.rate)
        if self.rate.definition.name == "positive_rate" and (
            len(classes) == 2 or self.rate.label is not None
        ):
            outcome = classes[1] if self.rate.label is None else self.rate.label
            measure = f"the share decided {spell(outcome)}" + f", {measure}," * bool(self.rate.where)
        return f"the ratio of {measure} in the lowest {self.other.by} to that in the highest"

    def __str__(self) -> str:
        return bound_in_words(self.relation, self.limit)


def bound_in_words(relation: str, limit: float) -> str:
    """
    >>> bound_in_words(">=", 0.8), bound_in_words("<=", 1.125)
    ('at least 0.80', 'at most 1.125')
    """
    digits = ".2f" if round(limit, 2) == limit else "g"
    return f"at {'most' if relation == '<=' else 'least'} {limit:{digits}}"


def ratio_limit(constraint: Constraint) -> RatioLimit | None:
    """For `a >= 0.8 * b`, either way round, and for `gap(a, factor=0.8) <= 0`."""
    excess = Sum.of(constraint.excess)
    if excess.constant:
        return None
    match excess.terms:
        case ((_, Gap(rate=Basic() as rate) as gap),) if gap.factor != 1:
            return RatioLimit(rate, gap, ">=", gap.factor)
    match Sum.of(constraint.left).terms, Sum.of(constraint.right).terms:
        case ((own, Basic() as left),), ((its, Basic() as right),) if 0 < own != its > 0 and left != right:
            if its == 1:
                return RatioLimit(right, left, ">=" if constraint.relation == "<=" else "<=", own)
            return RatioLimit(left, right, constraint.relation, its / own)
    return None
