"""The basic rates. Each says what one row adds to its numerator and to its denominator.

All take `column=value` to pick rows, `label=` to pick a class and `head=` to pick one of several outputs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.expressions import Basic, Definition, Value, checked_value, restricted


@dataclass(frozen=True)
class Case:
    """Every kind of row `[cells, 1]` against every decision `[1, classes]` that it could get."""

    y: Tensor
    decision: Tensor
    label: int  # the class that counts as positive
    reference: Tensor  # the earlier decision, for churn

    @property
    def positive(self) -> Tensor:
        return self.y == self.label

    @property
    def accepted(self) -> Tensor:
        return self.decision == self.label


@dataclass(frozen=True)
class RegressionCase:
    """Unit vectors over a regression's events: squared error, being at or above each edge, and any row."""

    edges: tuple[float, ...]

    def event(self, index: int) -> Tensor:
        return torch.eye(len(self.edges) + 2, dtype=torch.float64)[index]

    def at_least(self, edge: float) -> Tensor:
        return self.event(1 + self.edges.index(edge))


RATES: dict[str, Callable[..., Basic]] = {}


def _rate(
    better: int = 0,
    needs: str = "rows",
    per_class: bool = True,
    ratio: bool = False,
    regression: bool = False,
    binomial: bool = True,
    largest: Callable[..., float] | None = None,
    requires: tuple[Callable[..., bool], str] | None = None,
) -> Callable[[Callable[..., tuple[Any, Any]]], Callable[..., Basic]]:
    """Turn a counting rule into the function that users call, and make it known to the parser.

    `largest` gives, from the rate's own arguments, the most that a row can add if that is not 1.
    `requires` is a test of the rate's own arguments, and the same in words.
    """

    def register(count: Callable[..., tuple[Any, Any]]) -> Callable[..., Basic]:
        name = count.__name__
        own = list(inspect.signature(count).parameters.values())[1:]
        parameters = tuple(parameter.name for parameter in own)
        definition = Definition(
            name, count, parameters, better, needs, per_class, ratio, regression, binomial, largest
        )

        def build(*args: Value, label: Value | None = None, head: int | None = None, **where: Any) -> Basic:
            arguments = _bind(name, own, args, {key: where.pop(key) for key in parameters if key in where})
            if requires and not requires[0](*arguments):
                raise DerandError(f"{name}() needs {requires[1]}.")
            if label is not None and not per_class:
                raise DerandError(f"{name}() covers all classes, so it takes no label=.")
            if head is not None and (regression or type(head) is not int or head < 0):
                raise DerandError(
                    f"head= numbers a classifier's outputs from 0, so it cannot be {head!r} here."
                )
            label = None if label is None else checked_value("label", label)
            return restricted(Basic(definition, arguments, (), label, head), where)

        build.__name__ = name
        build.__qualname__ = name
        build.__doc__ = count.__doc__
        build.__module__ = count.__module__
        # `build` takes the rule's name, so copying a rate to another process must find the rule inside it.
        vars(build)["rule"] = count
        count.__qualname__ = f"{name}.rule"
        RATES[name] = build
        return build

    return register


def _bind(name: str, own: list[inspect.Parameter], args: Any, named: dict[str, Any]) -> tuple[Value, ...]:
    names = ", ".join([*(parameter.name for parameter in own), "column=value"])
    usage = f"Write {name}({names}), where column=value is optional."
    try:
        bound = inspect.Signature(own).bind(*args, **named)
    except TypeError:
        raise DerandError(usage) from None
    bound.apply_defaults()
    values = tuple(checked_value(name, value) for value in bound.args)
    if any(isinstance(v, str) != (p.annotation is str) for p, v in zip(own, values, strict=True)):
        raise DerandError(usage)
    return values


@_rate(better=-1, per_class=False)
def error(case: Case) -> tuple[Any, Any]:
    """P(decision ≠ label)."""
    return case.decision != case.y, 1


@_rate(better=1, per_class=False)
def accuracy(case: Case) -> tuple[Any, Any]:
    """P(decision = label)."""
    return case.decision == case.y, 1


@_rate()
def positive_rate(case: Case) -> tuple[Any, Any]:
    """P(decision positive)."""
    return case.accepted, 1


@_rate(better=1, needs="positive rows")
def tpr(case: Case) -> tuple[Any, Any]:
    """P(decision positive | label positive), also called recall."""
    return case.accepted & case.positive, case.positive


@_rate(better=-1, needs="negative rows")
def fpr(case: Case) -> tuple[Any, Any]:
    """P(decision positive | label negative)."""
    return case.accepted & ~case.positive, ~case.positive


@_rate(better=-1, needs="positive rows")
def fnr(case: Case) -> tuple[Any, Any]:
    """P(decision negative | label positive)."""
    return ~case.accepted & case.positive, case.positive


@_rate(better=1, needs="negative rows")
def tnr(case: Case) -> tuple[Any, Any]:
    """P(decision negative | label negative), also called specificity."""
    return ~case.accepted & ~case.positive, ~case.positive


@_rate(
    better=-1,
    binomial=False,
    largest=max,
    requires=(lambda fn, fp: min(fn, fp) >= 0 < fn + fp, "fn and fp of 0 or more, and not both 0"),
)
def cost(case: Case, fn: float = 1, fp: float = 1) -> tuple[Any, Any]:
    """The mean cost of a row, where a false negative costs `fn` and a false positive `fp`."""
    missed = (case.positive & ~case.accepted).double()
    return fn * missed + fp * (case.accepted & ~case.positive).double(), 1


@_rate(better=1, needs="positive rows", ratio=True)
def precision(case: Case) -> tuple[Any, Any]:
    """P(label positive | decision positive)."""
    return case.accepted & case.positive, case.accepted


@_rate(
    better=1, needs="positive rows", ratio=True, binomial=False, requires=(lambda beta: beta > 0, "beta > 0")
)
def fscore(case: Case, beta: float = 1) -> tuple[Any, Any]:
    """(1 + β²)·TP / (β²·positives + accepted): the weighted harmonic mean of precision and recall."""
    positive = case.positive.double()
    accepted = case.accepted.double()
    return (1 + beta**2) * positive * accepted, beta**2 * positive + accepted


@_rate(better=-1, per_class=False)
def churn(case: Case, reference: str = "reference") -> tuple[Any, Any]:
    """P(decision ≠ the earlier decision in the column `reference`)."""
    return case.decision != case.reference, 1


@_rate(better=-1, per_class=False, regression=True, binomial=False)
def squared_error(case: RegressionCase) -> tuple[Any, Any]:
    """The mean of (prediction − target)²."""
    return case.event(0), case.event(-1)


@_rate(per_class=False, regression=True, requires=(lambda a, b: 0 <= a < b <= 1, "0 <= low < high <= 1"))
def share(case: RegressionCase, low: float, high: float) -> tuple[Any, Any]:
    """P(low ≤ prediction < high), on the scale of 0 to 1. The first and last bins are open-ended."""
    from_low = case.at_least(low) if low > 0 else case.event(-1)
    return from_low - (case.at_least(high) if high < 1 else 0), case.event(-1)


recall = RATES["recall"] = tpr
