"""The Lightning module that a config's `model` describes."""

import lightning as L
from torch import nn

from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import call_own
from derand_torch.encoding.features import Scalar
from derand_torch.encoding.schema import one_hot_runs
from derand_torch.errors import DerandError, nearest
from derand_torch.fitting.boosted.probabilities import ScorerRecipe
from derand_torch.kernels.heads import ScoreColumn
from derand_torch.rates.problem import Problem
from derand_torch.training.modules import MLP, Linear, Scorer
from derand_torch.training.recording import find_problem
from derand_torch.training.searching import Boosted, Thresholds

_NETWORKS = {"linear": Linear, "mlp": MLP}


def build_module(setup: Setup, problem: Problem) -> L.LightningModule:
    settings = dict(setup.config["model"])
    if "_target_" in settings:
        return own_module(setup, problem)
    name = settings.pop("name")
    settings.pop("monotone", None)  # it is for the strategy
    if name == "thresholds":
        groups = setup.dataset.schema.group_features if settings["by_group"] else []
        return Thresholds(problem, _score_feature(setup), groups)
    if name == "boosted":
        return _boosted(setup, problem)
    x = setup.dataset.splits["train"].x
    return _NETWORKS[name](problem, x, setup.compiled.output.width, **settings)


def _boosted(setup: Setup, problem: Problem) -> Boosted:
    if setup.compiled.output.kind == "regression":
        raise DerandError("model=boosted is for classes. For a quantity, use model=linear or model=mlp.")
    label = None if setup.config["model"]["score"] is None else _score_column(setup)
    model = ScorerRecipe(one_hot_runs(setup.dataset.schema), label)
    return Boosted(problem, setup.compiled.output.width, model, setup.task.smoothing is not False)


def _score_column(setup: Setup) -> ScoreColumn:
    schema = setup.dataset.schema
    place = _score_feature(setup)
    feature = next(each for each in schema.features if each.column == schema.feature_names[place])
    assert isinstance(feature, Scalar)
    if schema.kind != "binary":
        raise DerandError(
            "model.score is the probability of a positive, so it needs two classes. Set dataset.positive."
        )
    if feature.flagged:
        raise DerandError(f"model.score={feature.column} has missing values. Give every row a probability.")
    if feature.low < 0 or feature.high > 1:
        raise DerandError(
            f"model.score={feature.column} runs from {feature.low:g} to {feature.high:g}, but must be "
            "the probability of a positive, from 0 to 1. Convert it, or leave model.score out."
        )
    return ScoreColumn(place, feature.mean, feature.scale)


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


def own_module(setup: Setup, problem: Problem) -> L.LightningModule:
    """A Lightning module is trained as it says, and a plain network as `model=mlp` is."""
    model = setup.config["model"]
    x = setup.dataset.splits["train"].x
    outputs = setup.compiled.output.width
    module = call_own(setup.config, "model", problem=problem, x=x, features=x.shape[1], outputs=outputs)
    if isinstance(module, L.LightningModule):
        if find_problem(module) is not problem:
            raise DerandError(
                f"{model['_target_']} must take the task's `problem` as an argument, and use it."
            )
        return module
    if not isinstance(module, nn.Module):
        raise DerandError(f"model._target_ must give a torch module, not a {type(module).__name__}.")
    l2 = 10 / len(x) if model.get("l2") is None else model["l2"]
    return Scorer(module, problem, model.get("lr", 0.01), l2, model.get("agile", True))
