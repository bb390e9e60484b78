"""One model's certificate, as people read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from derand_torch.guarantees.caveats import Caveat
from derand_torch.guarantees.certificate import Certificate, Entry
from derand_torch.guarantees.verdicts import Check, Interval, RateInterval, Verdict
from derand_torch.rates.ratio_limits import bound_in_words

_MOST_RATES = 24


@dataclass(frozen=True, repr=False)
class Statement:
    """What some rows prove about one model."""

    certificate: Certificate

    @property
    def verdict(self) -> Verdict:
        return self._entry.verdict

    @property
    def constraints(self) -> list[Check]:
        return self._entry.constraints

    @property
    def objective(self) -> Interval:
        return self._entry.objective

    @property
    def rates(self) -> list[RateInterval]:
        return self._entry.rates

    @property
    def caveats(self) -> list[Caveat]:
        return self.certificate.caveats

    @property
    def is_broken(self) -> bool:
        """Whether a constraint fails, or is estimated to be clearly beyond its limit."""
        return self._entry.is_broken

    def to_json(self) -> dict[str, Any]:
        """As a run's certificate.json."""
        return self.certificate.to_json()

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    @property
    def _entry(self) -> Entry:
        (entry,) = self.certificate.strategies.values()
        return entry

    def _lines(self) -> Iterator[str]:
        certificate = self.certificate
        (name,) = certificate.strategies
        yield f"{name} on {certificate.rows:,} rows, at {100 * certificate.confidence:g}% confidence"
        yield f"  {self.objective.name} {_range(self.objective)}"
        yield ""
        yield f"Constraints: {self._summary()}"
        yield from (f"  Note: {caveat.text}" for caveat in certificate.caveats)
        for check in self.constraints:
            part = f" on the {check.judged_on:,} rows with a label" * (check.judged_on < certificate.rows)
            yield f"  {check.name}: {check.verdict}{part}. {_standing(check)}."
            needed = f" A verdict would take roughly {check.rows_needed:,} rows." if check.rows_needed else ""
            yield f"    {check.shown.quantity} is {check.shown.proof}.{needed}"
        if rates := [rate for rate in self.rates if rate.name != self.objective.name]:
            yield from ("", "Rates")
        yield from (f"  {rate.name} {_range(rate)} on {rate.rows:,} rows" for rate in rates[:_MOST_RATES])
        if rates[_MOST_RATES:]:
            yield f"  and {len(rates) - _MOST_RATES:,} more"
        if notes := [each for each in certificate.left_out if "drift" not in each.bound]:
            yield ""
        yield from (f"No {each.bound}. {each.reason}" for each in notes)

    def _summary(self) -> str:
        if self.verdict == "not enough data" and all(each.verdict == "holds" for each in self.constraints):
            return "not enough data for a verdict on these rows as a whole"
        if self.verdict == "not enough data":
            return "not enough data for a verdict; what is proven follows"
        if self.verdict == "estimated" and self.is_broken:
            return "estimated, and clearly beyond a limit"
        return self.verdict if self.constraints else "none"


def printable(text: str) -> str:
    """Users' names may hold control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _standing(check: Check) -> str:
    if (ratio := check.as_ratio) is None:
        return f"It {_range(check)}"
    return f"The ratio {_range(ratio)}, and must be {bound_in_words(ratio.relation, ratio.limit)}"


def _range(interval: Interval) -> str:
    if interval.value is None:
        return "cannot be measured"
    low, high = ("unbounded" if end is None else f"{end:.4f}" for end in (interval.low, interval.high))
    return f"is {interval.value:.4f} ({low} to {high})"
