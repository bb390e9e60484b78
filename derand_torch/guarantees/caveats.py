"""What a verdict leaves out or rests on, counted so that it can be stated beside the verdict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from derand_torch.guarantees.measured import Measured, rates_in, uses_labels
from derand_torch.rates.basic import positive_rate
from derand_torch.rates.expressions import Gap, spell
from derand_torch.rates.groups import NO_GROUP, Groups, groups_of, listed
from derand_torch.rates.labels import GROUP, HAS_LABEL, Labels
from derand_torch.rates.levels import MISSING_LEVEL, blank_groups
from derand_torch.rates.linear_forms import largest
from derand_torch.rates.problem import Problem, columns_of

LEFT_OUT = "small groups"

_MOST_NAMES = 5
_STRAY_ROWS = 10  # a group with fewer is more likely a slip than a population
_USUAL_MIN_GROUP = 30
_OF_PROBABILITIES = (
    "The groups are known only as probabilities, so their rates are estimates and prove nothing. The slope "
    "assumes that the probabilities are calibrated, and that within a true group they say nothing of the "
    "label or the decision. That fails if the model reads what they were made from, such as the address. "
    "The slope then tends to overstate a gap. Weighting rows by the probabilities tends to understate it."
)


@dataclass(frozen=True)
class Caveat:
    """Where one `is_partial`, the constraints cannot be said to hold for the rows as a whole."""

    about: str  # "labels", "groups", LEFT_OUT, "probabilities", "weights", "outcome" or "training rows"
    rows: int
    text: str
    is_partial: bool = False


@dataclass(frozen=True)
class Training:
    """What a certificate needs to know of how a model was trained.

    Attributes:
        levels: For each column, how many of its levels training saw. Any further ones are new.
        merged: For a column whose small groups were merged, the level that holds them.
        reused_rows: How many of the certificate's rows trained the model.
        skipped_rows: Those of its table that were set aside for lack of a label.
    """

    levels: Mapping[str, int] = field(default_factory=dict)
    merged: Mapping[str, int] = field(default_factory=dict)
    is_weighted: bool = False
    reused_rows: int = 0
    skipped_rows: int = 0


def caveats_of(measured: Measured, training: Training) -> list[Caveat]:
    found = [
        *_of_labels(measured, training),
        *_of_groups(measured, training),
        *_of_weights(measured, training),
        *_of_outcome(measured),
    ]
    text = (
        f"These rows include the {training.reused_rows:,} that the model was trained on, so its figures are "
        "too good and prove nothing about new rows. Use rows that training did not see, such as those that "
        "a run's splits.csv calls test."
    )
    counted = (each for each in (Caveat("training rows", training.reused_rows, text), *found) if each)
    return [*(each for each in counted if each.rows), *_of_small_groups(measured)]


def blank_group(name: str, problem: Problem, labels: Labels) -> Caveat | None:
    rows = labels.count(_are_in(labels.attributes[name], blank_groups(problem.levels[name])))
    if not rows:
        return None
    if not problem.blank_is_group:
        return Caveat("groups", rows, f"{rows:,} rows have no {name}, so no gap covers them.", True)
    text = (
        f"{rows:,} rows have no {name}. They count as a group of their own, named {MISSING_LEVEL!r}. To keep "
        "them for the objective alone, set task.blank_is_group=false (in Python, blank_is_group=False)."
    )
    return Caveat("groups", rows, text)


def small_groups(name: str, problem: Problem, groups: Groups) -> Caveat | None:
    text = (
        f"With fewer rows than min_group={problem.min_group:,}, these {_plural(name)} are left out of the "
        f"constraints and verdicts: {listed(groups.small)}."
    )
    return Caveat(LEFT_OUT, sum(groups.small.values()), text) if groups.small else None


def _of_small_groups(measured: Measured) -> Iterator[Caveat]:
    """A group without any of these rows is named too."""
    problem = measured.compiled.problem
    for name, groups in measured.compiled.groups.items():
        if left_out := small_groups(name, problem, groups):
            yield left_out
        here = groups_of(problem, name, measured.labels).compared
        stray = {group: rows for group in groups.compared if (rows := here.get(group, 0)) < _STRAY_ROWS}
        if not problem.min_group and stray and sum(rows >= _USUAL_MIN_GROUP for rows in here.values()) > 1:
            text = (
                f"These {_plural(name)} have too few rows here to prove any gap: {listed(stray)}. "
                f"task.min_group={_USUAL_MIN_GROUP} leaves such groups out of constraints and verdicts "
                "(in an audit, --min-group; in Python, min_group=)."
            )
            yield Caveat("groups", sum(stray.values()), text)


def _of_labels(measured: Measured, training: Training) -> Iterator[Caveat]:
    skipped = training.skipped_rows
    yield Caveat(
        "labels", skipped, f"{skipped:,} rows of the table have no label, and were left out of the run."
    )

    labels = measured.labels
    is_needed = any(map(uses_labels, measured.compiled.problem.constraints))
    if HAS_LABEL in labels.attributes and (is_needed or measured.labelled_rows):
        rows = measured.rows - measured.labelled_rows
        text = (
            f"{rows:,} rows have no label. Figures that need labels are measured on the other "
            f"{measured.labelled_rows:,}, and say nothing of rows that are unlike those."
        )
        yield Caveat("labels", rows, text, is_partial=is_needed)


def _of_groups(measured: Measured, training: Training) -> Iterator[Caveat | None]:
    labels = measured.labels
    problem = measured.compiled.problem
    picked, compared, references = columns_of(problem)
    for name in sorted({*picked, *compared} - set(references)):
        codes = labels.attributes[name]
        levels = problem.levels.get(name)
        groups = measured.compiled.groups.get(name)
        if levels is not None or (groups and NO_GROUP not in groups.compared):
            rows = labels.count(codes < 0 if levels else codes == NO_GROUP)
            text = f"{rows:,} rows are in no {name}, so no limit on it covers them."
            yield Caveat("groups", rows, text, is_partial=True)
        if name == GROUP and labels.group_probabilities is not None:
            yield Caveat("probabilities", measured.rows, _OF_PROBABILITIES)
            continue
        if levels is None:
            continue
        yield blank_group(name, problem, labels)

        is_new = codes >= training.levels.get(name, len(levels))
        if groups:
            is_new &= _are_in(codes, [levels.index(str(group)) for group in groups.compared])
        rows = labels.count(is_new)
        new = [repr(levels[code]) for code in codes[is_new].unique().tolist()]
        some = ", ".join(new[:_MOST_NAMES] + ["..."] * (len(new) > _MOST_NAMES))
        text = f"{rows:,} rows have a {name} that training did not see: {some}. Each counts as a group."
        yield Caveat("groups", rows, text)

        if (level := training.merged.get(name)) is not None:
            rows = labels.count(codes == level)
            text = (
                f"{rows:,} rows are in small groups that count together as {levels[level]!r}, "
                "so no gap among those is measured."
            )
            yield Caveat("groups", rows, text)


def _of_weights(measured: Measured, training: Training) -> Iterator[Caveat]:
    weight = measured.labels.weight
    if weight is not None:
        rows = measured.labels.count(weight == 0)
        yield Caveat("weights", rows, f"{rows:,} rows have the weight 0, so they count in no rate.")
    elif training.is_weighted:
        text = (
            f"The model was trained with weights, and these {measured.rows:,} rows have none, so the rates "
            "here are not those that were constrained. Add the weights, or weights of 1 if rows count alike."
        )
        yield Caveat("weights", measured.rows, text, is_partial=True)


def _of_outcome(measured: Measured) -> Iterator[Caveat]:
    """A four-fifths rule that names no outcome may guard the one that nobody wants."""
    compiled = measured.compiled
    if compiled.output.classes != 2:
        return
    other, positive = map(spell, compiled.classes)
    rates = compiled.values(measured.terms)
    for index, limit in compiled.ratio_limits.items():
        if isinstance(limit.other, Gap) and limit.rate == positive_rate():
            shares = 1 - rates[rates_in(compiled, compiled.stated_by(index))]
            ratio = -largest(-shares) / largest(shares)
            if ratio < limit.limit:
                text = (
                    f"{compiled.problem.constraints[index]} protects the outcome {positive}. For the outcome "
                    f"{other} the ratio is {ratio:.2f}, not {limit}. If that is the one people want, use "
                    f"four_fifths(label={other})."
                )
                yield Caveat("outcome", measured.rows, text)


def _plural(name: str) -> str:
    return "groups" if name == GROUP else f"groups of {name}"


def _are_in(codes: Tensor, chosen: list[int]) -> Tensor:
    return torch.isin(codes, codes.new_tensor(chosen))
