"""The Lightning module for a user's `model._target_`."""

import lightning as L
from torch import nn

from derand_torch.app.own import call_own
from derand_torch.app.setup import Setup
from derand_torch.errors import DerandError
from derand_torch.rates.problem import Problem
from derand_torch.training.modules import Scorer
from derand_torch.training.recording import find_problem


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
