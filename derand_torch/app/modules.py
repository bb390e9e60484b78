"""The Lightning module that a config's `model` describes."""

import lightning as L

from derand_torch.app.setup import Setup
from derand_torch.errors import DerandError, nearest
from derand_torch.rates.problem import Problem
from derand_torch.training.modules import MLP, Linear
from derand_torch.training.searching import Thresholds

_NETWORKS = {"linear": Linear, "mlp": MLP}


def build_module(setup: Setup, problem: Problem) -> L.LightningModule:
    settings = dict(setup.config["model"])
    name = settings.pop("name")
    if name == "thresholds":
        groups = setup.dataset.schema.group_features if settings["by_group"] else []
        return Thresholds(problem, _score_feature(setup), groups)
    x = setup.dataset.splits["train"].x
    return _NETWORKS[name](problem, x, setup.compiled.output.width, **settings)


def _score_feature(setup: Setup) -> int:
    """The place among the features of the column that `model.score` names."""
    schema = setup.dataset.schema
    model = setup.config["model"]
    numbers = [
        name for name, kind in schema.input_types.items() if kind == "number" and name in schema.feature_names
    ]
    for name in numbers:
        if name.casefold() == str(model["score"]).casefold():
            return schema.feature_names.index(name)
    raise DerandError(
        f"model={model['name']} needs model.score=COLUMN, a feature of numbers, not {model['score']!r}. "
        f"{nearest(model['score'], numbers)}"
    )
