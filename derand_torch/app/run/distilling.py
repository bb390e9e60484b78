"""What a run tells `Distill` of its table, and what it refuses for it before training."""

from derand_torch.app.run.setup import Setup
from derand_torch.distillation.distill import Distill, cannot_distill, check_output, warn_not_monotone
from derand_torch.distillation.monotone import directions_of
from derand_torch.strategies.base import Strategy


def for_table(strategies: dict[str, Strategy], setup: Setup) -> dict[str, Strategy]:
    """The strategies, bound to the columns of `model.monotone`."""
    model = setup.config["model"]
    schema = setup.dataset.schema
    directions = directions_of(model.get("monotone"), schema.inputs)
    name, strategy = list(strategies.items())[-1]
    if not isinstance(strategy, Distill):
        if directions:
            warn_not_monotone(name)
        return strategies
    check_output(setup.compiled.output)
    if "_target_" in model or model["name"] == "mlp":
        raise cannot_distill(model.get("_target_", "model=mlp"))
    return {name: strategy.for_table(schema, directions)}
