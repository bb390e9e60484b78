"""The callback that turns the trained ensemble into deterministic modules."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.fitting import pipeline
from derand_torch.fitting.networks import user_members
from derand_torch.fitting.networks.locating import Usage
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.devices import exact_device
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, output_of
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy, check_name
from derand_torch.strategies.varbin import VarBin
from derand_torch.training import checkpointed, shipping
from derand_torch.training.lagrangian import Lagrangian, outcome_of, splits_of, usage_of
from derand_torch.training.passes import evaluation_passes
from derand_torch.training.recording import Recorder


class Derandomize(L.Callback):
    """Applies strategies, by default `VarBin`, when training ends.

    `models` then maps each strategy's name to its module. Pass a strategy by keyword to name it yourself,
    or in YAML list them as `using`. The models' figures go to the loggers, also in `validate` and `test`.
    """

    def __init__(
        self, *strategies: Strategy, using: Sequence[Strategy] | Strategy = (), **named: Strategy
    ) -> None:
        if isinstance(using, Strategy):
            named["using"] = using
        else:
            strategies += tuple(using)
        for strategy in (*strategies, *named.values()):
            if not isinstance(strategy, Strategy):
                raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.VarBin(seed=0).")
        for strategy in strategies:
            check_name(strategy.name)
        self._strategies = {strategy.name: strategy for strategy in strategies} | named
        if len(self._strategies) < len(strategies) + len(named):
            raise DerandError("Two strategies share a name. Name them, as in Derandomize(a=..., b=...).")
        self._strategies = self._strategies or {VarBin.name: VarBin()}
        self.models: dict[str, Deterministic] = {}
        self._module: L.LightningModule | None = None
        self._usage: Usage | None = None

    def predictor(self, name: str | None = None) -> L.LightningModule:
        """One of the `models`, by default the last, for `trainer.predict(post.predictor(), loader)`."""
        if not self.models:
            raise DerandError("There are no models yet. Fit first, or load them with test(ckpt_path=...).")
        if name is not None and name not in self.models:
            raise DerandError(f"There is no model {name!r}. {nearest(name, self.models)}")
        return shipping.Predictor(self.models[name or list(self.models)[-1]], self._module, self._usage)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == "fit":
            _lagrangian(trainer)
            self.models = {}

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        lagrangian = _lagrangian(trainer)
        lagrangian.on_train_end(trainer, pl_module)
        self._finish(trainer, pl_module, lagrangian)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning skips `on_train_end` when it resumes from the last step."""
        lagrangian = _lagrangian(trainer)
        lagrangian.on_fit_end(trainer, pl_module)
        if lagrangian.ensemble is not None and not self.models:
            self._finish(trainer, pl_module, lagrangian)
        if self.models and self._usage is not None:
            with _or_warning("The models were not added to the checkpoints"):
                checkpointed.add_to_saved(trainer, self.models, self._usage)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._evaluate(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._evaluate(trainer, pl_module, "test")

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.models and self._usage is not None:
            with _or_warning("The models were not added to the checkpoint"):
                checkpointed.add_models(checkpoint, self.models, self._usage)

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING or isinstance(pl_module, shipping.Predictor):
            return
        if found := checkpointed.read_models(checkpoint, list(self._strategies), pl_module):
            self.models, self._usage = found
            self._module = pl_module
        elif not self.models:
            message = (
                "The checkpoint holds no deterministic models, which need the training rows. "
                "Call fit(module, loader, ckpt_path=...) to get them."
            )
            warnings.warn(message, DerandWarning, stacklevel=2)

    def _finish(self, trainer: L.Trainer, module: L.LightningModule, lagrangian: Lagrangian) -> None:
        ensemble, data = outcome_of(lagrangian)
        self.models = pipeline.derandomize(ensemble, data, self._strategies)
        self._module = module
        self._usage = usage_of(lagrangian)
        if not (trainer.loggers and trainer.is_global_zero):
            return
        compiled = data.require_compiled("Logging")
        metrics = shipping.figures_in_memory(ensemble, self.models, compiled, splits_of(lagrangian))
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
            if isinstance(logger, MLFlowLogger):
                with _or_warning("The models were not stored in MLflow"):
                    shipping.log_artifacts(logger, self.models, compiled.problem)

    def _evaluate(self, trainer: L.Trainer, module: L.LightningModule, split: str) -> None:
        if not self.models or self._usage is None:
            return
        with _or_warning("The deterministic models were not measured, which takes batches like training's"):
            recorder = Recorder(trainer, module, self._usage)
            passes = evaluation_passes(trainer)
            for index, batches in enumerate(passes):
                rows = recorder.batches(batches)
                name = f"{split}_{index}" if len(passes) > 1 else split
                metrics = shipping.figures_of_batches(self.models, recorder.problem, rows, name)
                module.log_dict(metrics, sync_dist=True)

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
        user_members.check_weights(weights, len(members))
        inputs = Inputs(x if isinstance(x, tuple) else (x,))
        if not inputs.tensors():
            raise DerandError(
                f"x must hold tensors, not a {type(x).__name__}. Convert it with torch.as_tensor."
            )
        device = exact_device(inputs.tensors()[0].device)
        inputs = inputs.map(lambda tensor: tensor.to(device))
        targets = torch.zeros(inputs.rows) if y is None else y
        labels = Labels.of(
            targets.cpu() if isinstance(targets, Tensor) else targets, group, key, sample_weight
        )
        labels = labels.map(lambda column: column.to(device))
        if len(labels) != inputs.rows:
            raise DerandError(f"x has {inputs.rows} rows, but y has {len(labels)}.")
        width = user_members.width_of(members, inputs, problem or Problem())
        rows = Rows([inputs], labels)
        data = FitData(rows) if problem is None or y is None else pipeline.prepare(problem, width, rows)
        output = data.compiled.output if data.compiled else output_of(problem or Problem(), width)
        ensemble = user_members.given_ensemble(members, weights, output, rows)
        data = replace(data, rows=data.rows.scored(ensemble.members))
        self.models = pipeline.derandomize(ensemble, data, self._strategies)
        self._module = self._usage = None
        return self.models


@contextmanager
def _or_warning(consequence: str) -> Iterator[None]:
    """For what nobody asked for outright, whose failure must not cost the user a training or a test."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{consequence} ({type(error).__name__}: {error}).", DerandWarning, stacklevel=3)


def _lagrangian(trainer: Any) -> Lagrangian:
    for callback in trainer.callbacks:
        if isinstance(callback, Lagrangian):
            return callback
    raise DerandError("Derandomize needs an ensemble. Add dr.Lagrangian() to the Trainer's callbacks.")
