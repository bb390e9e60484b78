"""The callback that turns the trained ensemble into deterministic modules."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels, score_matrix
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy
from derand_torch.strategies.varbin import VarBin
from derand_torch.training.lagrangian import Lagrangian
from derand_torch.training.network import check_raw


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
        assert lagrangian.ensemble is not None
        self._apply(lagrangian.ensemble, lagrangian._data)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning skips `on_train_end` when it resumes from the last step."""
        lagrangian = _lagrangian(trainer)
        lagrangian.on_fit_end(trainer, pl_module)
        if lagrangian.ensemble is not None and not self.models:
            self._apply(lagrangian.ensemble, lagrangian._data)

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
    ) -> dict[str, Deterministic]:
        """Derandomize `members` of your own, which return raw scores, without a `Trainer`.

        `x` holds training rows: a tensor, a dict, or a tuple of the members' arguments. `Balanced`,
        `BestIterate` and `Auto` also need `y` and a `problem`. Its rates tell what the scores mean; without
        one, a single score is binary and several are classes.
        """
        weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        if weights.shape != (len(members),) or not (weights >= 0).all() or not 0 < weights.sum() < torch.inf:
            raise DerandError(
                f"Give one weight of zero or more for each of the {len(members)} members, not all zero."
            )
        inputs = Inputs(x if isinstance(x, tuple) else (x,))
        if not inputs.tensors():
            raise DerandError(
                f"x must hold tensors, not a {type(x).__name__}. Convert it with torch.as_tensor."
            )
        labels = Labels.of(torch.zeros(inputs.rows) if y is None else y, group, key)
        labels = labels.map(lambda column: column.to(inputs.tensors()[0].device))
        if len(labels) != inputs.rows:
            raise DerandError(f"x has {inputs.rows} rows, but y has {len(labels)}.")
        width = _width(members, inputs, problem or Problem())
        compiled = None if problem is None or y is None else CompiledProblem.of(problem, width, labels)
        output = compiled.output if compiled else (problem or Problem())._output(width)
        used = weights.nonzero()[:, 0]
        frozen = Members.of([members[index] for index in used.tolist()], output, inputs)
        self._apply(
            Ensemble(frozen, weights[used] / weights.sum()), FitData(Rows([inputs], labels), compiled)
        )
        return self.models

    def _apply(self, ensemble: Ensemble, data: FitData) -> None:
        self.models = {name: each.fit(ensemble, data) for name, each in self._strategies.items()}


def _lagrangian(trainer: Any) -> Lagrangian:
    for callback in trainer.callbacks:
        if isinstance(callback, Lagrangian):
            return callback
    raise DerandError("Derandomize needs an ensemble. Add dr.Lagrangian() to the Trainer's callbacks.")


def _width(members: Sequence[nn.Module], inputs: Inputs, problem: Problem) -> int:
    """The number of scores a row, on which the members must agree."""
    probe = inputs[:8].map(lambda x: x.float() if x.is_floating_point() else x)
    widths = set()
    for member in members:
        if not isinstance(member, nn.Module):
            raise DerandError("Members must be nn.Modules. For other models, use dr.from_probabilities.")
        score = partial(deepcopy(member).to(probe.tensors()[0].device).float().eval(), *probe.args)
        with torch.no_grad():
            width = score_matrix(score(), probe.rows).shape[1]
            check_raw(score, problem._output(width))
        widths.add(width)
    if len(widths) > 1:
        raise DerandError(f"The members give {sorted(widths)} scores a row. All must give the same number.")
    return widths.pop()
