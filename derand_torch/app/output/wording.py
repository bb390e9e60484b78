"""Rates, constraints and figures as the terminal and the report say them: in the user's own names."""

import math
from dataclasses import dataclass

from derand_torch.app.tasks import RocMatching, Task
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.rates.expressions import Abs, Basic, Constraint, Extreme, Gap, Rate, Sum, Value, Worst
from derand_torch.rates.ratio_limits import RatioLimit, ratio_limit

_RATES = {
    "error": "the share of wrong decisions",
    "accuracy": "the share of right decisions",
    "positive_rate": "the share of rows decided {label}",
    "tpr": "the share decided {label} among rows whose true {target} is {label}",
    "fnr": "the share decided {other} among rows whose true {target} is {label}",
    "fpr": "the share decided {label} among rows whose true {target} is {other}",
    "tnr": "the share decided {other} among rows whose true {target} is {other}",
    "precision": "the share of {label} decisions that are right",
    "fscore": "the F{0} score for {label}",
    "cost": "the mean cost, at {0} for a missed {label} and {1} for a wrong one",
    "churn": "the share of decisions that differ from {0}",
    "squared_error": "the mean squared miss of {target}, on a scale of 0 to 1",
    "share": "the share of rows with a predicted {target} {bin}",
}


def figure(value: float | None, like: float | None = None) -> str:
    """Four decimals, or six where the value, or the one it is to be `like`, is as small as a squared error.

    >>> figure(0.12345), figure(0.0012345), figure(-1e-12), figure(None)
    ('0.1235', '0.001234', '0.0000', '–')
    """
    if value is None or not math.isfinite(value):
        return "–"
    return format(value, "z.6f" if 1e-9 < abs(like or value) < 0.01 else "z.4f")


def number(value: float | None, form: str = "z.4f") -> str:
    """
    >>> number(0.0012345), number(12000, ","), number(math.nan)
    ('0.0012', '12,000', '–')
    """
    return "–" if value is None or not math.isfinite(value) else format(value, form)


def signed(violation: float) -> str:
    """A plus marks an exceeded constraint, by however little.

    >>> signed(1e-6), signed(-1e-6), signed(-0.02)
    ('+0.0000', '0.0000', '-0.0200')
    """
    return number(violation, "+.4f" if violation > 0 else "z.4f")


def capitalised(text: str) -> str:
    """`str.capitalize` would put the user's names in lower case."""
    return text[:1].upper() + text[1:]


@dataclass(frozen=True)
class Words:
    schema: Schema
    task: Task

    def constraint(self, constraint: Constraint) -> str:
        if ratio := ratio_limit(constraint):
            return capitalised(self._ratio(ratio))
        left = _alone(constraint.left)
        right = Sum.of(constraint.right)
        limit = f"at {'most' if constraint.relation == '<=' else 'least'} {self.expression(right)}"
        if isinstance(left, Gap) and left.factor == 1:
            text = f"{self.expression(left.rate)} differs by {limit} between groups of {self.column(left.by)}"
        elif isinstance(left, Gap) and right == Sum((), 0.0):
            text = (
                f"in every group of {self.column(left.by)}, {self.expression(left.rate)} is at least "
                f"{left.factor:g} times that of any other (the figures are the shortfall)"
            )
        elif isinstance(left, Abs) and (pair := self._pair(left)):
            text = f"{pair[0]} differs by {limit} {pair[1]}"
        else:
            text = f"{self.expression(left)} is {limit}"
        return capitalised(text.removesuffix(",")) + (
            " (the figures are the first less the second)." if right.terms else "."
        )

    def expression(self, rate: Rate) -> str:
        if isinstance(rate, Basic):
            kind = self.kind(rate)
            return f"{kind.removesuffix(',')} (for {self.scope(rate)})" if rate.where else kind
        if isinstance(rate, Gap) and rate.factor == 1:
            return f"the largest gap between groups of {self.column(rate.by)} in {self.expression(rate.rate)}"
        if isinstance(rate, Abs):
            return f"the size of ({self.expression(rate.inner)})"
        if isinstance(rate, Worst):
            return f"{self.expression(rate.rate)} in the worst group of {self.column(rate.by)}"
        if isinstance(rate, Extreme):
            options = "; ".join(map(self.expression, rate.options))
            return f"the {'largest' if rate.is_largest else 'smallest'} of ({options})"
        if not isinstance(rate, Sum):
            return str(rate)
        parts = [(w, f"{abs(w):g} times " * (abs(w) != 1) + self.expression(term)) for w, term in rate.terms]
        if rate.constant or not parts:
            parts.append((rate.constant, f"{abs(rate.constant):g}"))
        text = " ".join(f"{'minus' if weight < 0 else 'plus'} {part}" for weight, part in parts)
        return text.removeprefix("plus ")

    def kind(self, rate: Basic) -> str:
        """What the rate counts, on whichever rows."""
        classes = self.schema.classes
        label = rate.label if rate.label is not None else classes[1] if len(classes) == 2 else None
        others = [each for each in classes if str(each) != str(label)]
        named = "a given class" if label is None else self.label(label)
        text = _RATES[rate.definition.name].format(
            *rate.arguments,
            label=named,
            other=self.label(others[0]) if len(others) == 1 == len(classes) - 1 else f"not {named}",
            target=self.schema.target.column,
            bin=self.bin(rate) if rate.definition.name == "share" else "",
        )
        return text if rate.head is None else f"{text}, at {self.head(rate.head)},"

    def scope(self, rate: Basic) -> str:
        """The rows that the rate is taken on."""
        picked = [f"{self.column(name)} “{value}”" for name, value in rate.where]
        return f"rows with {' and '.join(picked)}" if picked else "all rows"

    def column(self, attribute: str) -> str:
        if attribute == GROUP and self.schema.group_probabilities:
            return " / ".join(self.schema.group_probabilities)
        found = self.schema.attributes.get(attribute)
        return " & ".join(found.columns) if found else attribute

    def label(self, label: Value) -> str:
        return f"“{self.class_name(label)}”"

    def class_name(self, label: Value) -> str:
        """Where a quantity was clipped into classes, the outer ones stand for more than their number."""
        derived = self.schema.derived.get(self.schema.target.column)
        ends = derived.arguments if derived and derived.rule == "clip" else []
        wider = dict(zip(map(str, ends), (" or fewer", " or more"), strict=False))
        return f"{label}{wider.get(str(label), '')}"

    def head(self, head: int) -> str:
        if not isinstance(self.task, RocMatching):
            return f"output {head}"
        return f"the {100 * self.task.fprs[head % len(self.task.fprs)]:g}% setting"

    def bin(self, rate: Basic) -> str:
        """In the target's own units. The first and the last bin are open-ended."""
        target = self.schema.target
        low, high = (f"{target.low + float(end) * (target.high - target.low):.6g}" for end in rate.arguments)
        if rate.arguments[0] == 0:
            return f"below {high}"
        return f"of {low} or more" if rate.arguments[1] == 1 else f"from {low} to {high}"

    def _ratio(self, ratio: RatioLimit) -> str:
        rate = self.expression(ratio.rate)
        if isinstance(ratio.other, Gap):
            text = (
                f"in every group of {self.column(ratio.other.by)}, {rate} is {ratio} times that of any other"
            )
        else:
            text = f"{rate} is {ratio} times {self.expression(ratio.other).removesuffix(',')}"
        return f"{text} (the figures are the ratio)."

    def _pair(self, size: Abs) -> tuple[str, str] | None:
        """What is compared, and with what, if `size` is the distance of a rate from a number or its like."""
        inner = Sum.of(size.inner)
        match inner.terms:
            case ((1, rate),):
                return self.expression(rate), f"from {-inner.constant:zg}"
            case ((1, Basic() as first), (-1, Basic() as second)) if not inner.constant:
                if self.kind(first) == self.kind(second):
                    return self.kind(first), f"between {self.scope(first)} and {self.scope(second)}"
                return self.expression(first), f"from {self.expression(second)}"
        return None


def _alone(rate: Rate) -> Rate:
    """The rate itself, where it is a sum of just that."""
    whole = Sum.of(rate)
    return whole.terms[0][1] if [w for w, _ in whole.terms] == [1] and not whole.constant else rate
