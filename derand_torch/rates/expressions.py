"""Rates and what can be built from them. `str` of any of them is text that the parser reads back."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from derand_torch.errors import DerandError

Value = int | float | str

WORD = re.compile(r"[^\W\d]\w*")  # what the parser reads without quotes


def spell(value: Value) -> str:
    """
    >>> spell(2.0), spell(0.05), spell("O'Hara")
    ('2', '0.05', "'O''Hara'")
    """
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return repr(value).removesuffix(".0")


def checked_value(name: str, value: Any) -> Value:
    """One finite number or text. True and False become text, to be matched with a column's names."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bool):
        return str(value)
    if not isinstance(value, int | float) or not abs(value) < 2**53:
        raise DerandError(f"{name} takes one text or one number below 2^53, not {value!r}.")
    return int(value) if value == int(value) else value


def _number(value: Any) -> float:
    if isinstance(value, Rate):
        raise DerandError(
            "A rate can be scaled only by a number. Write a / b >= 0.8 as a >= 0.8 * b, "
            "and use precision() or fscore() for those ratios."
        )
    if not isinstance(value, Real) or not math.isfinite(value):
        raise DerandError(f"Rates combine with other rates and with finite numbers, not with {value!r}.")
    return float(value)


class Rate:
    """A share of rows, or a formula of such shares. Comparing one gives a `Constraint`."""

    def leaves(self) -> Iterator["Basic"]:
        raise NotImplementedError

    def __add__(self, other: "Rate | float") -> "Rate":
        left = Sum.of(self)
        right = Sum.of(other)
        return Sum(left.terms + right.terms, _number(left.constant + right.constant))

    __radd__ = __add__

    def __mul__(self, factor: float) -> "Rate":
        whole = Sum.of(self)
        factor = _number(factor)
        terms = tuple((_number(factor * weight), rate) for weight, rate in whole.terms)
        return Sum(terms, _number(factor * whole.constant))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Rate":
        if _number(divisor) == 0:
            raise DerandError("A rate cannot be divided by zero.")
        return self * (1 / divisor)

    def __neg__(self) -> "Rate":
        return self * -1

    def __sub__(self, other: "Rate | float") -> "Rate":
        return self + -Sum.of(other)

    def __rsub__(self, other: float) -> "Rate":
        return -self + other

    def __abs__(self) -> "Rate":
        return self if isinstance(self, Abs) else Abs(self)

    def __le__(self, other: "Rate | float") -> "Constraint":
        return Constraint(self, "<=", other if isinstance(other, Rate) else Sum.of(other))

    def __ge__(self, other: "Rate | float") -> "Constraint":
        return Constraint(self, ">=", other if isinstance(other, Rate) else Sum.of(other))

    def __lt__(self, other: Any) -> "Constraint":
        raise DerandError("Constraints are not strict. Use <= or >=.")

    __gt__ = __lt__

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Definition:
    """How a basic rate counts: `count(case, *arguments)` gives a row's numerator and denominator."""

    name: str
    count: Callable[..., tuple[Any, Any]]
    parameters: tuple[str, ...]  # the names of its arguments
    better: int  # +1 if higher is better, −1 if lower is, 0 if neither
    needs: str  # the rows without which it is undefined
    per_class: bool  # whether it is about one class, named by `label=`
    ratio: bool  # whether the denominator depends on the decisions
    regression: bool
    binomial: bool  # whether each row adds 0 or 1 to either count
    largest: Callable[..., float] | None = None


@dataclass(frozen=True, repr=False)
class Basic(Rate):
    """One ratio of counts, on the rows that match `where`."""

    definition: Definition
    arguments: tuple[Value, ...] = ()
    where: tuple[tuple[str, Value], ...] = ()
    label: Value | None = None
    head: int | None = None

    @property
    def reference(self) -> str | None:
        """The column of earlier decisions that the rate compares with: its text argument, if it has one."""
        return next((argument for argument in self.arguments if isinstance(argument, str)), None)

    @property
    def largest(self) -> float:
        """The most that the rate of a classifier can be."""
        return 1.0 if self.definition.largest is None else float(self.definition.largest(*self.arguments))

    def leaves(self) -> Iterator["Basic"]:
        yield self

    def __str__(self) -> str:
        taken = ("label", "head", *self.definition.parameters)
        parts = [spell(argument) for argument in self.arguments]
        for name, value in self.where:
            parts += [f"{name if WORD.fullmatch(name) and name not in taken else spell(name)}={spell(value)}"]
        parts += [f"{k}={spell(v)}" for k, v in (("label", self.label), ("head", self.head)) if v is not None]
        return f"{self.definition.name}({', '.join(parts)})"


def restricted(rate: Basic, columns: Mapping[str, Any]) -> Basic:
    """`rate` on only those rows that also have these values."""
    if twice := [name for name, _ in rate.where if name in columns]:
        raise DerandError(f"{rate} already picks rows by {twice[0]!r}. Use each column once.")
    more = ((name, checked_value(name, value)) for name, value in columns.items())
    return replace(rate, where=tuple(sorted([*rate.where, *more])))


@dataclass(frozen=True, repr=False)
class Sum(Rate):
    terms: tuple[tuple[float, Rate], ...]
    constant: float = 0.0

    @staticmethod
    def of(value: Rate | float) -> "Sum":
        if isinstance(value, Rate):
            return value if isinstance(value, Sum) else Sum(((1.0, value),))
        return Sum((), _number(value))

    def leaves(self) -> Iterator[Basic]:
        for _, rate in self.terms:
            yield from rate.leaves()

    def __str__(self) -> str:
        parts = [(w, str(rate) if abs(w) == 1 else f"{spell(abs(w))} * {rate}") for w, rate in self.terms]
        if self.constant or not parts:
            parts.append((self.constant, spell(abs(self.constant))))
        text = "".join(f" {'-' if weight < 0 else '+'} {part}" for weight, part in parts)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


@dataclass(frozen=True, repr=False)
class Abs(Rate):
    inner: Rate

    def __post_init__(self) -> None:
        if not all(isinstance(term, Basic) for _, term in Sum.of(self.inner).terms):
            raise DerandError("abs() takes a sum of plain rates, with no abs(), gap() or class mean inside.")

    def leaves(self) -> Iterator[Basic]:
        return self.inner.leaves()

    def __str__(self) -> str:
        return f"abs({self.inner})"


@dataclass(frozen=True, repr=False)
class Gap(Rate):
    """The largest `factor`·rate(a) − rate(b) over two groups a and b of the column `by`."""

    rate: Basic
    by: str = "group"
    factor: float = 1.0

    def leaves(self) -> Iterator[Basic]:
        yield self.rate

    def __str__(self) -> str:
        by = "" if self.by == "group" else f", by={spell(self.by)}"
        return f"gap({self.rate}{by}{'' if self.factor == 1 else f', factor={spell(self.factor)}'})"


def gap(rate: Rate, by: str = "group", factor: float = 1.0) -> Rate:
    """The largest difference in `rate` between two groups, and over classes if it names none.

    With a `factor`, the larger rate is scaled by it first: `gap(r, factor=0.8) <= 0` asks that every
    group has at least 0.8 times the rate of every other.
    """
    if not isinstance(rate, Basic) or not isinstance(by, str):
        raise DerandError("gap takes one plain rate and a column's name, as in gap(tpr(), by='race').")
    if by in dict(rate.where):
        raise DerandError(f"gap runs over every value of {by!r}, so {rate} may not pick one.")
    if not 0 < _number(factor) <= 1:
        raise DerandError(f"The least ratio between two groups must be above 0 and at most 1, not {factor}.")
    return Gap(rate, by, float(factor))


@dataclass(frozen=True, repr=False)
class Constraint:
    """`left <= right` or `left >= right`."""

    left: Rate
    relation: str
    right: Rate

    @property
    def excess(self) -> Rate:
        """By how much the constraint is exceeded; it holds where this is zero or less."""
        return self.left - self.right if self.relation == "<=" else self.right - self.left

    def __bool__(self) -> bool:
        raise DerandError("A constraint is not true or false. Write a <= rate <= b as two constraints.")

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"
