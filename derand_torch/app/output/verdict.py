"""What a run comes to, in plain words: the start of its report, and the end of what it prints."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import torch

from derand_torch.app.output.wording import Words, figure, number
from derand_torch.app.run.outcome import Outcome
from derand_torch.encoding.schema import GROUP
from derand_torch.guarantees.verdicts import Assessment, Check
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.expressions import Constraint, Gap

Tone = Literal["good", "open", "bad"]

_MOST_CLASSES = 12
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


def words_of(outcome: Outcome) -> Words:
    return Words(outcome.dataset.schema, outcome.task)


def standings(outcome: Outcome) -> list[Standing]:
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


def _widest(outcome: Outcome, constraint: Constraint, train: Reading, test: Reading) -> str:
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


def headline(outcome: Outcome) -> tuple[Tone, str]:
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


def cost(outcome: Outcome) -> str:
    """The shipped model against the unconstrained one."""
    own = outcome.figures(outcome.chosen, "test").objective
    free = outcome.figures("unconstrained", "test").objective
    worse = (own < free) == outcome.compiled.problem.maximize
    change = "the same" if own == free else f"{figure(abs(own - free), own)} {'worse' if worse else 'better'}"
    return (
        f"On the test rows {_objective(outcome)} is {figure(own)}, against {figure(free)} for the "
        f"unconstrained model{f': {change}' if math.isfinite(own - free) else ''}."
    )


def _objective(outcome: Outcome) -> str:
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


def aims_to_meet(outcome: Outcome) -> bool:
    """Whether the run's strategy tried to meet the constraints, and not only to follow the ensemble."""
    return outcome.chosen == "auto" or bool(outcome.config.get("strategy", {}).get("strict"))


def advice_on_a_miss(outcome: Outcome) -> str:
    if meeting := [name for name in outcome.models if not outcome.unmet(name)]:
        return f"These strategies meet them: {', '.join(meeting)}."
    if outcome.chosen == "auto":
        return "Loosen them with task.slack, or give a group with few rows another group's name in the table."
    if outcome.config.get("strategy", {}).get("strict") is False:
        return "Try strategy.strict=true or +strategy=auto, which aim to meet them."
    return "Try +strategy=auto, which looks among several strategies for a model that meets them."


def decisions(outcome: Outcome) -> str:
    """How the test rows are decided, beside what the unconstrained model would do."""
    words = words_of(outcome)
    schema = outcome.dataset.schema
    models = (outcome.models[outcome.chosen], outcome.unconstrained)
    own, free = (_means(outcome, model) for model in models)
    if schema.kind == "regression":
        means = schema.decode(torch.tensor([*own, *free]))
        return f"Its mean prediction on the test rows is {means[0]:.5g} (unconstrained: {means[1]:.5g})."
    if schema.kind == "binary":
        setting = f" at {words.head(0)}" if outcome.compiled.output.width > 1 else ""
        negative, positive = map(words.label, schema.classes)
        return (
            f"It decides {positive} for {own[1]:.1%} of the test rows{setting} (unconstrained: "
            f"{free[1]:.1%}), and {negative} for {own[0]:.1%}."
        )
    commonest = sorted(range(len(own)), key=lambda index: -own[index])[:_MOST_CLASSES]
    shares = [f"{words.label(schema.classes[index])} for {own[index]:.1%}" for index in sorted(commonest)]
    rest = f", and others for {1 - sum(own[index] for index in commonest):.1%}" * (len(own) > len(shares))
    return f"It decides {', '.join(shares)}{rest} of the test rows."


def use_of_groups(outcome: Outcome) -> str:
    schema = outcome.dataset.schema
    if GROUP not in schema.attributes:
        return ""
    column = words_of(outcome).column(GROUP)
    if schema.use_groups:
        return f"It reads {column} to decide."
    if outcome.config["model"]["name"] == "boosted" and outcome.compiled.problem.constraints:
        return f"It estimates {column} from the other columns, which some laws treat as using it."
    return ""


def next_step(outcome: Outcome) -> str:
    if outcome.certificate.verdict(outcome.chosen) == "holds":
        return ""
    if outcome.unmet(outcome.chosen):
        if outcome.unmet("stochastic"):
            return ""  # the run's notes say what to do then
        lost = "The stochastic model meets the constraints on the training rows, and the strategy lost that."
        return f"{lost} {advice_on_a_miss(outcome)}"
    audit = "Auditing more labelled rows (derand audit) narrows what is proven."
    if outcome.task.confidence is not None:
        return audit
    return f"{audit} With task.confidence=0.9, training leaves a margin that makes new rows likelier to pass."


def _means(outcome: Outcome, model: Deterministic) -> list[float]:
    """Each class's share of the test rows' decisions, or the mean value. Of several heads, the first."""
    rows = outcome.rows["test"]
    decided = rows.decisions(model).reshape(len(rows), -1)[:, 0]
    weight = torch.ones(len(rows), dtype=torch.float64) if rows.labels.weight is None else rows.labels.weight
    if decided.is_floating_point():
        return [(weight @ decided.double() / weight.sum()).item()]
    return (decided.bincount(weight, outcome.compiled.output.classes) / weight.sum()).tolist()
