"""The Lightning module that a config's `model` describes."""

import lightning as L
from torch import nn

from derand_torch.app.run.distilling import FOR_STRATEGY
from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import call_own
from derand_torch.errors import DerandError
from derand_torch.rates.problem import Problem
from derand_torch.training.modules import MLP, Linear, Scorer
from derand_torch.training.recording import find_problem

_NETWORKS = {"linear": Linear, "mlp": MLP}


def build_module(setup: Setup, problem: Problem) -> L.LightningModule:
    settings = {key: value for key, value in setup.config["model"].items() if key not in FOR_STRATEGY}
    if "_target_" in settings:
        return _own_module(setup, problem)
    name = settings.pop("name")
    return _NETWORKS[name](problem, setup.rows["train"].x, setup.compiled.output.width, **settings)


def _own_module(setup: Setup, problem: Problem) -> L.LightningModule:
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
