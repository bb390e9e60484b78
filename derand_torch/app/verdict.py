"""What a run comes to, in plain words: the start of its report, and the end of what it prints."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from derand_torch.app.wording import Words, figure, number
from derand_torch.guarantees.verdicts import Assessment, Check
from derand_torch.rates.expressions import Constraint, Gap

if TYPE_CHECKING:
    from derand_torch.app.outcome import Outcome

Tone = Literal["good", "open", "bad"]

_GLOSSES = {
    "mean TPR": "the true-positive rate, averaged over the settings",
    "G-mean": "the geometric mean of the classes' accuracies",
    "H-mean": "the harmonic mean of the classes' accuracies",
    "Q-mean": "one less the root mean square of the classes' errors",
    "worst-class accuracy": "the lowest of any class",
}


@dataclass(frozen=True)
class Reading:
    """A constraint's quantity for one model on one set of rows."""

    value: float
    excess: float

    @property
    def word(self) -> str:
        return "no rows" if math.isnan(self.excess) else "unmet" if self.excess > 0 else "met"

    def __str__(self) -> str:
        return f"{number(self.value)} {self.word}"


@dataclass(frozen=True)
class Standing:
    """One constraint of the run's model."""

    asks: str
    check: Check
    unconstrained: Reading  # on the test rows
    train: Reading
    test: Reading
    widest: str  # for a gap, the groups that set it

    @property
    def meaning(self) -> str:
        """What follows for the limit that was asked for."""
        verdict = self.check.verdict
        return (
            f"{verdict} for the limit asked" if verdict == "not enough data" else f"the constraint {verdict}"
        )


def words_of(outcome: "Outcome") -> Words:
    return Words(outcome.dataset.schema, outcome.task)


def standings(outcome: "Outcome") -> list[Standing]:
    words = words_of(outcome)
    checks = outcome.certificate.strategies[outcome.chosen].constraints

    def readings(method: str, split: str) -> list[Reading]:
        excesses = outcome.figures(method, split).excess.tolist()
        return [
            Reading(check.limit + (excess if check.relation == "<=" else -excess), excess)
            for check, excess in zip(checks, excesses, strict=True)
        ]

    columns = zip(
        outcome.compiled.problem.constraints,
        checks,
        readings("unconstrained", "test"),
        readings(outcome.chosen, "train"),
        readings(outcome.chosen, "test"),
        strict=True,
    )
    return [
        Standing(
            words.constraint(constraint), check, free, train, test, _widest(outcome, constraint, train, test)
        )
        for constraint, check, free, train, test in columns
    ]


def _widest(outcome: "Outcome", constraint: Constraint, train: Reading, test: Reading) -> str:
    """The two groups that are furthest apart where a gap is unmet, with the rows behind their rates."""
    gap = constraint.left
    if not isinstance(gap, Gap) or "unmet" not in (train.word, test.word):
        return ""
    split, rows_name = ("train", "training") if train.word == "unmet" else ("test", "test")
    values = outcome.figures(outcome.chosen, split).rates.tolist()
    sizes = outcome.compiled.counts(outcome.tables[outcome.chosen, split]).below.tolist()
    weighted = " by weight" * (outcome.rows[split].labels.weight is not None)
    by_label = defaultdict(list)  # with many classes, a gap runs over each
    for rate, value, size in zip(outcome.compiled.rates, values, sizes, strict=True):
        where = dict(rate.where)
        group = where.pop(gap.by, None)
        bare = replace(rate, where=tuple(where.items()), label=None if gap.rate.label is None else rate.label)
        if group is not None and bare == gap.rate and size:
            rows = f"{size:,.0f} row{'s' * (size != 1)}{weighted}"
            by_label[rate.label].append((value, f"“{group}” ({value:.4f} of {rows})"))
    label, groups = max(by_label.items(), key=lambda item: gap.factor * max(item[1])[0] - min(item[1])[0])
    about = "" if label is None else f", for {words_of(outcome).label(label)},"
    return f"Furthest apart on the {rows_name} rows{about} are {min(groups)[1]} and {max(groups)[1]}."


def headline(outcome: "Outcome") -> tuple[Tone, str]:
    verdicts = [check.verdict for check in outcome.certificate.strategies[outcome.chosen].constraints]
    total = len(verdicts)
    if not total:
        return "good", "The model is deterministic, and has no constraints to meet."

    def its(count: int) -> str:
        if count == total:
            return "its constraint" if total == 1 else "its constraints"
        return f"{count} of its {total} constraints"

    def some(count: int) -> str:
        return ("it" if total == 1 else "them") if count == total else f"{count} of {total}"

    holding = verdicts.count("holds")
    if missed := len(outcome.unmet(outcome.chosen)):
        misses = f"The model misses {its(missed)} on the training rows"
        if holding == total:
            return "open", f"{misses}, but the test rows prove {some(total)} for new data."
        return "bad", f"{misses}."
    meets = f"The model meets {its(total)}"
    if holding == total:
        return "good", f"{meets}, and the test rows prove {some(total)} for new data."
    if failing := verdicts.count("fails"):
        return "bad", f"{meets} on the training rows, but the test rows refute {some(failing)} for new data."
    proven = f"The test rows prove {some(holding)}" if holding else "The test rows are too few to prove that"
    if missed := len(outcome.unmet(outcome.chosen, "test")):
        return "open", (
            f"{meets} on the training rows. On the test rows it misses {some(missed)}, which may be chance."
        )
    return "open", f"{meets} on the training and test rows. {proven} for new data."


def cost(outcome: "Outcome") -> str:
    """The shipped model against the unconstrained one."""
    own = outcome.figures(outcome.chosen, "test").objective
    free = outcome.figures("unconstrained", "test").objective
    worse = (own < free) == outcome.compiled.problem.maximize
    change = "the same" if own == free else f"{figure(abs(own - free), own)} {'worse' if worse else 'better'}"
    return (
        f"On the test rows {_objective(outcome)} is {figure(own)}, against {figure(free)} for the "
        f"unconstrained model{f': {change}' if math.isfinite(own - free) else ''}."
    )


def _objective(outcome: "Outcome") -> str:
    objective = outcome.compiled.problem.objective
    name = outcome.objective_name
    if name in _GLOSSES:
        return f"its {name} ({_GLOSSES[name]})"
    meaning = words_of(outcome).expression(objective)
    return meaning if name == str(objective) else f"its {name} ({meaning})"


def proven_violation(assessment: Assessment) -> str:
    """The verdict or, where the rows leave that open, the most that they allow the violation to be."""
    excesses = [
        math.inf if check.proven is None else abs(check.proven - check.limit)
        for check in assessment.constraints
        if check.verdict != "holds"
    ]
    if assessment.verdict != "not enough data":
        return assessment.verdict
    return "unproven" if math.inf in excesses else f"at most +{math.ceil(max(excesses) * 1e4) / 1e4:.4f}"
