"""What to try when a strategy's model misses constraints that the stochastic model meets."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from derand_torch.app.outcome import Outcome


def aims_to_meet(outcome: "Outcome") -> bool:
    """Whether the run's strategy tried to meet the constraints, and not only to follow the ensemble."""
    return outcome.chosen == "auto" or bool(outcome.config.get("strategy", {}).get("strict"))


def advice_on_a_miss(outcome: "Outcome") -> str:
    if meeting := [name for name in outcome.models if not outcome.unmet(name)]:
        return f"These strategies meet them: {', '.join(meeting)}."
    if outcome.chosen == "auto":
        return "Loosen them with task.slack, or give a group with few rows another group's name in the table."
    if outcome.config.get("strategy", {}).get("strict") is False:
        return "Try strategy.strict=true or +strategy=auto, which aim to meet them."
    return "Try +strategy=auto, which looks among several strategies for a model that meets them."
