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
    """A share of rows, or a formula of such shares. Comparing one gives a `Constraint`.

    It is a type for annotations, and not a base for rates of your own.
    """

    def leaves(self) -> Iterator["Basic"]:
        raise unknown_rate(self)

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
        raise DerandError(
            "Constraints are not strict. Use <= or >=. For the larger of two rates, use dr.maximum(a, b)."
        )

    __gt__ = __lt__

    def __str__(self) -> str:
        return f"{type(self).__name__}()"

    def __repr__(self) -> str:
        return str(self)


def unknown_rate(rate: Rate) -> DerandError:
    return DerandError(
        f"{type(rate).__name__} is a subclass of dr.Rate, which cannot be counted. Build it from the rates "
        "that exist, as in 0.5 * dr.fnr() + 0.5 * dr.fpr(), dr.cost(fn=5) or dr.tpr(column=value)."
    )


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


def _require_plain(function: str, rate: Rate) -> None:
    list(rate.leaves())  # which refuses a subclass of the user's
    if others := [term for _, term in Sum.of(rate).terms if not isinstance(term, Basic)]:
        raise DerandError(f"{function}() takes a sum of plain rates, so it cannot take {others[0]}.")


@dataclass(frozen=True, repr=False)
class Abs(Rate):
    inner: Rate

    def __post_init__(self) -> None:
        _require_plain("abs", self.inner)

    def leaves(self) -> Iterator[Basic]:
        return self.inner.leaves()

    def __str__(self) -> str:
        return f"abs({self.inner})"


@dataclass(frozen=True, repr=False)
class Extreme(Rate):
    """The largest of some formulas, or else the smallest."""

    options: tuple[Rate, ...]
    is_largest: bool

    def leaves(self) -> Iterator[Basic]:
        for option in self.options:
            yield from option.leaves()

    def __str__(self) -> str:
        return f"{'max' if self.is_largest else 'min'}({', '.join(map(str, self.options))})"


def maximum(*rates: Rate | float) -> Rate:
    """The largest of `rates`, to be minimised or bounded from above. In text it is `max(...)`."""
    return _extreme(rates, is_largest=True)


def minimum(*rates: Rate | float) -> Rate:
    """The smallest of `rates`, to be maximised or bounded from below. In text it is `min(...)`."""
    return _extreme(rates, is_largest=False)


def _extreme(rates: tuple[Rate | float, ...], is_largest: bool) -> Rate:
    options = tuple(rate if isinstance(rate, Rate) else Sum.of(rate) for rate in rates)
    if len(options) < 2:
        raise DerandError("max and min take two or more rates. For one rate's worst group, use worst(rate).")
    return Extreme(options, is_largest)


@dataclass(frozen=True, repr=False)
class OverGroups(Rate):
    """Made of the values that a sum of plain rates has in each group of the column `by`."""

    rate: Rate
    by: str = "group"

    def __post_init__(self) -> None:
        name = type(self).__name__.lower()
        if not (isinstance(self.rate, Rate) and any(self.leaves()) and isinstance(self.by, str)):
            raise DerandError(f"{name} takes a rate and a column's name, as in {name}(tpr(), by='race').")
        _require_plain(name, self.rate)
        if picking := [rate for rate in self.leaves() if self.by in dict(rate.where)]:
            raise DerandError(
                f"{name} runs over every value of {self.by!r}, so {picking[0]} may not pick one."
            )

    def leaves(self) -> Iterator[Basic]:
        return self.rate.leaves()

    @property
    def _arguments(self) -> str:
        return str(self.rate) if self.by == "group" else f"{self.rate}, by={spell(self.by)}"


@dataclass(frozen=True, repr=False)
class Worst(OverGroups):
    def __str__(self) -> str:
        return f"worst({self._arguments})"


def worst(rate: Rate, by: str = "group") -> Rate:
    """The value of `rate` in the group where it is worst, and over classes if it names none.

    That is the highest of an error and the lowest of a recall. For a rate such as `positive_rate()`, which
    is neither good nor bad, it is the one that is furthest from where the problem wants it.
    """
    return Worst(rate, by)


@dataclass(frozen=True, repr=False)
class Gap(OverGroups):
    """The largest `factor`·rate(a) − rate(b) over two groups a and b."""

    factor: float = 1.0

    def __str__(self) -> str:
        return f"gap({self._arguments}{'' if self.factor == 1 else f', factor={spell(self.factor)}'})"


def gap(rate: Rate, by: str = "group", factor: float = 1.0) -> Rate:
    """The largest difference in `rate` between two groups, and over classes if it names none.

    With a `factor`, the larger rate is scaled by it first: `gap(r, factor=0.8) <= 0` asks that every
    group has at least 0.8 times the rate of every other.
    """
    if not 0 < _number(factor) <= 1:
        raise DerandError(f"The least ratio between two groups must be above 0 and at most 1, not {factor}.")
    return Gap(rate, by, float(factor))


def parts_of(rate: Rate) -> Iterator[Rate]:
    """A formula itself, and all that it adds up or takes the largest of."""
    yield rate
    if isinstance(rate, Sum | Extreme):
        for part in rate.options if isinstance(rate, Extreme) else (term for _, term in rate.terms):
            yield from parts_of(part)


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
