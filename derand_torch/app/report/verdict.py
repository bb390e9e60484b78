"""What a run comes to, in plain words."""

from dataclasses import dataclass
from typing import Literal

from derand_torch.app.advice import advice_on_a_miss
from derand_torch.app.outcome import Outcome

_TIGHTEN = "task.confidence=0.9 tightens the constraints so that they hold on new data."


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "open", "bad"]
    headline: str
    sentences: list[str]


def verdict_of(outcome: Outcome) -> Verdict:
    objective = _objective(outcome)
    if not outcome.compiled.problem.constraints:
        return Verdict("good", "The model is deterministic, and has no constraints to meet.", [objective])
    on_new_data = outcome.certificate.verdict(outcome.chosen)
    sentences = [objective, _evidence(outcome)]
    if outcome.unmet(outcome.chosen):
        if on_new_data == "holds":
            headline = "The constraints hold on new data, although the training rows miss them."
            return Verdict("open", headline, sentences)
        return Verdict(
            "bad", "The model misses its constraints on the training rows.", sentences + _remedy(outcome)
        )
    if on_new_data == "holds":
        return Verdict("good", "The model meets its constraints, and they hold on new data.", sentences)
    sentences += [_TIGHTEN] if outcome.task.confidence is None else []
    met = "The model meets its constraints on the training rows"
    if on_new_data == "fails":
        return Verdict("bad", f"{met}, but not on new data.", sentences)
    if outcome.unmet(outcome.chosen, "test"):
        return Verdict("open", f"{met}. On the test rows it misses them, which may be chance.", sentences)
    return Verdict("open", f"{met} and the test rows. These are too few to be sure of new data.", sentences)


def _objective(outcome: Outcome) -> str:
    own, stochastic, unconstrained = (
        outcome.figures(method, "test").objective
        for method in (outcome.chosen, "stochastic", "unconstrained")
    )
    return (
        f"Its {outcome.objective_name} on the test rows is {own:.4f} ({outcome.direction}), against "
        f"{stochastic:.4f} for the stochastic model and {unconstrained:.4f} for an unconstrained one."
    )


def _evidence(outcome: Outcome) -> str:
    certificate = outcome.certificate
    checks = certificate.strategies[outcome.chosen].constraints
    words = {"holds": "confirm", "fails": "refute", "not enough data": "leave open"}
    counts = {word: sum(check.verdict == verdict for check in checks) for verdict, word in words.items()}
    found = " and ".join(f"{word} {count}" for word, count in counts.items() if count)
    total = f"{len(checks)} constraint{'s' * (len(checks) > 1)}"
    return f"At {certificate.confidence:.0%} confidence, the test rows {found} of its {total}."


def _remedy(outcome: Outcome) -> list[str]:
    if outcome.unmet("stochastic"):
        return []  # the run's notes say what to do then
    if meeting := [name for name in outcome.models if not outcome.unmet(name)]:
        return [f"These strategies meet them on the training rows: {', '.join(meeting)}."]
    lost = "The stochastic model meets them on the training rows, and the strategy lost that."
    return [f"{lost} {advice_on_a_miss(outcome)}"]
