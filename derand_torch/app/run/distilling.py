"""What a run tells `Distill` of its table and its previous model, and what it refuses before training."""

import warnings

from derand_torch.app.run.setup import Setup
from derand_torch.distillation.distill import Distill, cannot_distill, check_output, warn_not_monotone
from derand_torch.distillation.monotone import directions_of
from derand_torch.errors import DerandWarning
from derand_torch.retraining.retrain import Retrain, check_retraining
from derand_torch.strategies.base import Strategy

FOR_STRATEGY = ("monotone", "previous", "max_flips")  # of the model's settings


def for_table(strategies: dict[str, Strategy], setup: Setup) -> dict[str, Strategy]:
    """The strategies, bound to `model.monotone`. A retrain has only the last, which stands for the run."""
    model = setup.config["model"]
    schema = setup.dataset.schema
    directions = directions_of(model.get("monotone"), schema.inputs)
    name, strategy = list(strategies.items())[-1]
    check_retraining(strategy, model.get("previous"), model.get("max_flips"), prefix="model.")
    previous = setup.previous
    if previous or isinstance(strategy, Distill):
        check_output(setup.compiled.output)
        if "_target_" in model or model["name"] == "mlp":
            raise cannot_distill(model.get("_target_", "model=mlp"))
    if isinstance(strategy, Distill):
        strategy = strategy.for_table(schema, directions)
    elif directions:
        warn_not_monotone(name)
    if previous is None:
        return strategies | {name: strategy}
    if not isinstance(setup.config["dataset"].get("split"), str):
        message = (
            "The test rows are drawn at random, so the previous model may have been trained on some of them, "
            "and their figures may be too good. Name rows that it has not seen with dataset.split=COLUMN."
        )
        warnings.warn(message, DerandWarning, stacklevel=2)
    return {name: Retrain(strategy, previous, model["max_flips"], schema)}
