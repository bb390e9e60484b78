"""Whether a run's model can be recommended, and what to try if not: the first lines of its results."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from derand_torch.app.output.verdict import words_of
from derand_torch.app.output.wording import figure
from derand_torch.app.run.outcome import Outcome
from derand_torch.fitting.evaluation import shortcomings

Tone = Literal["good", "open", "bad"]


@dataclass(frozen=True)
class Recommendation:
    tone: Tone  # "bad" is for a model that should not be used
    findings: list[str]  # the gravest first
    to_ship: bool  # whether nothing at all speaks against the model
    advice: str


def recommendation(outcome: Outcome) -> Recommendation:
    tone, on_constraints = _on_constraints(outcome)
    constant = _like_a_constant(outcome)
    own, free = (outcome.figures(method, "test") for method in (outcome.chosen, "unconstrained"))
    worse = shortcomings.worse_than_unconstrained(own, free, "test")
    misses_on_test = bool(outcome.unmet(outcome.chosen, "test"))
    findings = [constant, on_constraints, worse] if tone == "bad" else [constant, worse, on_constraints]
    if constant or (worse and misses_on_test):
        tone = "bad"
    elif worse and tone == "good":
        tone = "open"
    to_ship = tone != "bad" and not (worse or misses_on_test or outcome.unmet(outcome.chosen))
    if constant:
        # The limits took away what the objective asked for, or it never asked for more, or both.
        advice = f"{_advice_on_room(outcome)} {_advice_on_a_rare_label(outcome)}".strip()
    elif outcome.unmet(outcome.chosen):
        advice = _advice_on_a_miss(outcome)
    else:
        advice = "" if tone == "bad" else _advice_on_proof(outcome)
    return Recommendation(tone, list(filter(None, findings)), to_ship, advice)


def _on_constraints(outcome: Outcome) -> tuple[Tone, str]:
    checks = outcome.certificate.strategies[outcome.chosen].constraints
    verdicts = [check.verdict for check in checks]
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
    if "estimated" in verdicts:
        meets = (
            f"By an estimate from the group probabilities, the model meets {its(total)} on the training rows"
        )
        if broken := sum(check.is_broken for check in checks):
            return "bad", f"{meets}, but clearly misses {some(broken)} on the test rows."
        if missed := len(outcome.unmet(outcome.chosen, "test")):
            return "open", f"{meets}. On the test rows it misses {some(missed)}, which may be chance."
        return "open", f"{meets} and the test rows. Only true groups could prove that."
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


def _like_a_constant(outcome: Outcome) -> str:
    decided = outcome.decisions[outcome.chosen]
    schema = outcome.dataset.schema
    if (decided == decided[0]).all():
        if schema.kind == "regression":
            return "The model is constant: it predicts one value for every test row."
        label = words_of(outcome).label(schema.classes[int(decided[0])])
        return f"The model is constant: it decides {label} for every test row."
    own = outcome.figures(outcome.chosen, "test")
    return shortcomings.no_better_than_constant(outcome.compiled, own, outcome.rows["test"].labels, "test")


def _advice_on_a_rare_label(outcome: Outcome) -> str:
    if (index := shortcomings.rare_label(outcome.compiled, outcome.rows["train"].labels)) is None:
        return ""
    rare = words_of(outcome).label(outcome.dataset.schema.classes[index])
    return (
        f"{rare} is rare, so never deciding it already gives a low error. "
        f"To count both kinds of mistake alike, set task.objective={shortcomings.BALANCED_ERROR!r}."
    )


def _advice_on_room(outcome: Outcome) -> str:
    compiled = outcome.compiled
    if (rival := shortcomings.best_constant(compiled, outcome.rows["train"].labels)) is None:
        return ""
    looser = _looser(outcome)
    gains = looser["objective"].map(lambda objective: shortcomings.gain(compiled, objective, rival.objective))
    worthwhile = 0.5 * max([0, *gains])
    own = shortcomings.gain(compiled, outcome.figures(outcome.chosen, "train").objective, rival.objective)
    if worthwhile <= max(own, 0):
        return ""
    point = looser[gains > worthwhile].iloc[0]
    return (
        f"The limits leave too little room. With frontier.at={point.slack:g}, the stochastic model's "
        f"{outcome.objective_name} on the training rows is {figure(point.objective)}."
    )


def _advice_on_a_miss(outcome: Outcome) -> str:
    if meeting := [name for name in outcome.models if not outcome.unmet(name)]:
        return f"These strategies meet the constraints on the training rows: {', '.join(meeting)}."
    if any(map(outcome.unmet, outcome.meet_smoothed)):
        return (
            "The rates of small groups were smoothed, since fitting their noise does worse on new rows. "
            "To hold the model to the rates as counted, set task.smoothing=false."
        )
    if outcome.unmet("stochastic"):
        looser = _looser(outcome)
        if len(met := looser[looser["violation"] <= 0]):
            return f"The stochastic model meets the looser limits of frontier.at={met['slack'].min():g}."
        return ""
    lost = "The stochastic model meets the constraints on the training rows, and the strategy lost that."
    if "auto" in outcome.models:
        return lost
    return f"{lost} Try +strategy=auto, which looks among several strategies for a model that meets them."


def _looser(outcome: Outcome) -> pd.DataFrame:
    """The frontier beyond the run's slack. Like every other choice, advice leaves the test rows alone."""
    frontier = outcome.frontier
    return frontier[(frontier["split"] == "train") & (frontier["slack"] > outcome.task.slack)]


def _advice_on_proof(outcome: Outcome) -> str:
    if outcome.certificate.verdict(outcome.chosen) == "holds":
        return ""
    if outcome.certificate.verdict(outcome.chosen) == "estimated":
        return "If the true groups of some rows can be had, audit those (derand audit --groups)."
    audit = "Auditing more labelled rows (derand audit) narrows what is proven."
    # Where training has warned, as of small groups, a margin would take all the room that the limits leave.
    if outcome.task.confidence is not None or outcome.notes or not outcome.unmet(outcome.chosen, "test"):
        return audit
    return f"{audit} With task.confidence=0.9, training leaves a margin that makes new rows likelier to pass."
