"""What the report's first screen says besides the constraints."""

import torch

from derand_torch.app.advice import advice_on_a_miss
from derand_torch.app.outcome import Outcome
from derand_torch.app.verdict import words_of
from derand_torch.encoding.schema import GROUP
from derand_torch.kernels.deterministic import Deterministic

_MOST_CLASSES = 12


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
