"""Where a run's model stands on each constraint, what that costs and how it decides, in plain words."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from derand_torch.app.output.wording import Words, figure, number
from derand_torch.app.run.outcome import Outcome
from derand_torch.distillation.one_cut import OneCut
from derand_torch.encoding.schema import GROUP
from derand_torch.guarantees.verdicts import Assessment, Check
from derand_torch.rates.expressions import Constraint, Gap
from derand_torch.rates.linear_forms import classes_run_over, in_group

_MOST_CLASSES = 12
_GLOSSES = {
    "balanced error": "the mean of the two classes' errors",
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
        if verdict == "estimated":
            return "clearly beyond the limit" if self.check.is_broken else "not proven"
        return (
            f"{verdict} for the limit asked" if verdict == "not enough data" else f"the constraint {verdict}"
        )


def words_of(outcome: Outcome) -> Words:
    return Words(outcome.dataset.schema, outcome.task)


def standings(outcome: Outcome) -> list[Standing]:
    words = words_of(outcome)
    checks = outcome.certificate.strategies[outcome.chosen].constraints

    def readings(method: str, split: str) -> list[Reading]:
        figures = outcome.figures(method, split)
        return list(map(_reading, checks, figures.excess.tolist(), figures.ratios.tolist()))

    columns = zip(
        outcome.compiled.problem.constraints,
        [check.shown for check in checks],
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


def _reading(check: Check, excess: float, ratio: float) -> Reading:
    if check.as_ratio:
        return Reading(ratio, excess)
    return Reading(check.limit + (excess if check.relation == "<=" else -excess), excess)


def _widest(outcome: Outcome, constraint: Constraint, train: Reading, test: Reading) -> str:
    """The two groups that are furthest apart where a gap is unmet, with the rows behind their rates."""
    gap = constraint.left
    if not isinstance(gap, Gap) or "unmet" not in (train.word, test.word):
        return ""
    split, rows_name = ("train", "training") if train.word == "unmet" else ("test", "test")
    compiled = outcome.compiled
    values = dict(zip(compiled.rates, outcome.figures(outcome.chosen, split).rates.tolist(), strict=True))
    counts = compiled.counts(outcome.tables[outcome.chosen, split]).below.tolist()
    sizes = dict(zip(compiled.rates, counts, strict=True))
    weighted = " by weight" * (outcome.rows[split].labels.weight is not None)
    by_label = defaultdict(list)  # with many classes, a gap runs over each
    for label, group in product(classes_run_over(gap, compiled.classes), compiled.groups[gap.by].compared):
        formula = in_group(gap, group, label)
        if all(sizes[rate] for rate in formula.leaves()):
            weighed = zip(formula.terms, formula.leaves(), strict=True)
            value = formula.constant + sum(weight * values[rate] for (weight, _), rate in weighed)
            size = min(sizes[rate] for rate in formula.leaves())
            rows = f"{size:,.0f} row{'s' * (size != 1)}{weighted}"
            by_label[label].append((value, f"“{group}” ({value:.4f} of {rows})"))
    if not any(groups[1:] for groups in by_label.values()):
        return ""
    label, groups = max(by_label.items(), key=lambda item: gap.factor * max(item[1])[0] - min(item[1])[0])
    about = "" if label is None else f", for {words_of(outcome).label(label)},"
    return f"Furthest apart on the {rows_name} rows{about} are {min(groups)[1]} and {max(groups)[1]}."


def cost(outcome: Outcome) -> str:
    """The run's model against the unconstrained one."""
    own = outcome.figures(outcome.chosen, "test").objective
    free = outcome.figures("unconstrained", "test").objective
    worse = (own < free) == outcome.compiled.problem.maximize
    change = "the same" if own == free else f"{figure(abs(own - free), own)} {'worse' if worse else 'better'}"
    return (
        f"On the test rows {_objective(outcome)} is {figure(own)}, against {figure(free)} for the "
        f"unconstrained model{f': {change}' if math.isfinite(own - free) else ''}.{_accuracy(outcome)}"
    )


def _accuracy(outcome: Outcome) -> str:
    """Another objective, such as the G-mean, is usually bought with accuracy."""
    output = outcome.compiled.output
    has_heads = output.kind == "binary" and output.width > 1
    if output.kind == "regression" or has_heads or outcome.objective_name in ("error", "accuracy()"):
        return ""
    y = outcome.rows["test"].labels.y
    own, free = (
        _mean(outcome, outcome.decisions[method] == y) for method in (outcome.chosen, "unconstrained")
    )
    return f" Its accuracy is {own:.1%}, against {free:.1%}."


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


def decisions(outcome: Outcome) -> str:
    """How the test rows are decided, beside what the unconstrained model would do."""
    words = words_of(outcome)
    schema = outcome.dataset.schema
    own, free = (_means(outcome, method) for method in (outcome.chosen, "unconstrained"))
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
    if GROUP not in schema.levels:
        return ""
    column = words_of(outcome).column(GROUP)
    if schema.use_groups:
        return f"It reads {column} to decide."
    if isinstance(outcome.models[outcome.chosen], OneCut):
        return f"Only its training used {column}."
    if outcome.config["model"]["name"] == "boosted" and outcome.compiled.problem.constraints:
        return f"It estimates {column} from the other columns, which some laws treat as using it."
    return ""


def _means(outcome: Outcome, method: str) -> list[float]:
    """Each class's share of the test rows' decisions, or the mean value."""
    decided = outcome.decisions[method]
    if decided.is_floating_point():
        return [_mean(outcome, decided)]
    return [_mean(outcome, decided == index) for index in range(outcome.compiled.output.classes)]


def _mean(outcome: Outcome, values: Tensor) -> float:
    weight = outcome.rows["test"].labels.weight
    return float(values.double().mean() if weight is None else weight @ values.double() / weight.sum())
