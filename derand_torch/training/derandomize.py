"""The callback that turns the trained ensemble into deterministic modules."""

from collections.abc import Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.fitting import given, pipeline
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, output_of
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.varbin import VarBin
from derand_torch.training.lagrangian import Lagrangian, outcome_of


class Derandomize(L.Callback):
    """Applies strategies, by default `VarBin`, when training ends.

    `models` then maps each strategy's name to its module. Pass a strategy by keyword to name it yourself.
    """

    def __init__(self, *strategies: Strategy, **named: Strategy) -> None:
        for strategy in (*strategies, *named.values()):
            if not isinstance(strategy, Strategy):
                raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.VarBin(seed=0).")
        self._strategies = {strategy.name: strategy for strategy in strategies} | named
        if len(self._strategies) < len(strategies) + len(named):
            raise DerandError("Two strategies share a name. Name them, as in Derandomize(a=..., b=...).")
        self._strategies = self._strategies or {VarBin.name: VarBin()}
        self.models: dict[str, Deterministic] = {}

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == "fit":
            _lagrangian(trainer)
            self.models = {}

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        lagrangian = _lagrangian(trainer)
        lagrangian.on_train_end(trainer, pl_module)
        self.models = pipeline.derandomize(*outcome_of(lagrangian), self._strategies)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning skips `on_train_end` when it resumes from the last step."""
        lagrangian = _lagrangian(trainer)
        lagrangian.on_fit_end(trainer, pl_module)
        if lagrangian.ensemble is not None and not self.models:
            self.models = pipeline.derandomize(*outcome_of(lagrangian), self._strategies)

    def fit(
        self,
        members: Sequence[nn.Module],
        weights: Sequence[float] | Tensor,
        x: Any,
        y: Tensor | None = None,
        group: Any = None,
        *,
        problem: Problem | None = None,
        key: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Deterministic]:
        """Derandomize `members` of your own, which return raw scores, without a `Trainer`.

        `x` holds training rows: a tensor, a dict, or a tuple of the members' arguments. `Balanced`,
        `BestIterate`, `Auto` and `strict` also need `y` and a `problem`. Its rates tell what the scores mean;
        without one, a single score is binary and several are classes.
        """
        given.check_weights(weights, len(members))
        inputs = Inputs(x if isinstance(x, tuple) else (x,))
        if not inputs.tensors():
            raise DerandError(
                f"x must hold tensors, not a {type(x).__name__}. Convert it with torch.as_tensor."
            )
        labels = Labels.of(torch.zeros(inputs.rows) if y is None else y, group, key, sample_weight)
        labels = labels.map(lambda column: column.to(inputs.tensors()[0].device))
        if len(labels) != inputs.rows:
            raise DerandError(f"x has {inputs.rows} rows, but y has {len(labels)}.")
        width = given.width_of(members, inputs, problem or Problem())
        rows = Rows([inputs], labels)
        data = FitData(rows) if problem is None or y is None else pipeline.prepare(problem, width, rows)
        output = data.compiled.output if data.compiled else output_of(problem or Problem(), width)
        ensemble = given.given_ensemble(members, weights, output, inputs)
        self.models = pipeline.derandomize(ensemble, data, self._strategies)
        return self.models


def _lagrangian(trainer: Any) -> Lagrangian:
    for callback in trainer.callbacks:
        if isinstance(callback, Lagrangian):
            return callback
    raise DerandError("Derandomize needs an ensemble. Add dr.Lagrangian() to the Trainer's callbacks.")
