"""The callback that turns the trained ensemble into deterministic modules."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from derand_torch.errors import DerandError, DerandWarning, nearest, or_warning
from derand_torch.fitting import pipeline
from derand_torch.fitting.networks import rounding, user_members
from derand_torch.fitting.networks.locating import Usage
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.devices import exact_device
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, output_of
from derand_torch.saving import checkpoint as stored
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy, check_name
from derand_torch.strategies.varbin import VarBin
from derand_torch.training import refusals, shipping
from derand_torch.training.lagrangian import (
    Lagrangian,
    back_on_device,
    data_of,
    outcome_of,
    splits_of,
    usage_of,
)
from derand_torch.training.passes import evaluation_passes
from derand_torch.training.recording import Recorder, find_problem

_NO_STEP = (
    "This fit took no step, so it made no models. A Trainer that has reached max_epochs or max_steps does "
    "not train again: make a new one for each fit."
)


class Derandomize(L.Callback):
    """Applies strategies, by default `VarBin`, when training ends.

    `models` then maps each strategy's name to its module. Pass a strategy by keyword to name it yourself,
    or in YAML list them as `using`. The models' figures go to the loggers, also in `validate` and `test`.

    Args:
        dtype: What the networks run in. By default small ones run in float64, where the batch hardly
            matters. `torch.float32` is about as quick as the bare network, and reports how many rows lie
            within its rounding of a boundary.
    """

    def __init__(
        self,
        *strategies: Strategy,
        using: Sequence[Strategy] | Strategy = (),
        dtype: torch.dtype | str | Strategy | None = None,
        **named: Strategy,
    ) -> None:
        if isinstance(using, Strategy):
            named["using"], using = using, ()
        if isinstance(dtype, Strategy):
            named["dtype"], dtype = dtype, None
        self._dtype = rounding.dtype_of(dtype)
        strategies = tuple(map(_strategy, (*strategies, *using)))
        named = {name: _strategy(strategy) for name, strategy in named.items()}
        for strategy in strategies:
            check_name(strategy.name)
        self._strategies = {strategy.name: strategy for strategy in strategies} | named
        if len(self._strategies) < len(strategies) + len(named):
            raise DerandError("Two strategies share a name. Name them, as in Derandomize(a=..., b=...).")
        self._strategies = self._strategies or {VarBin.name: VarBin()}
        self.models: dict[str, Deterministic] = {}
        self._earlier: dict[str, Deterministic] = {}  # the same module's, from before this fit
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
            self._earlier = self.models if pl_module is self._module else {}
            self.models = {}

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # Every other checkpoint has been either written or loaded by this process.
        self._foreign = shipping.saved_checkpoints(trainer) - {str(trainer.ckpt_path)}

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        lagrangian = _lagrangian(trainer)
        if trainer.current_epoch == 0 and lagrangian.ensemble is None:
            refusals.rehearse(self._strategies, data_of(lagrangian))

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        lagrangian = _lagrangian(trainer)
        lagrangian.on_train_end(trainer, pl_module)
        self._finish(trainer, pl_module, lagrangian)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning skips `on_train_end` when it resumes from the last step."""
        lagrangian = _lagrangian(trainer)
        lagrangian.on_fit_end(trainer, pl_module)
        earlier, self._earlier = self._earlier, {}
        if lagrangian.ensemble is None:
            self.models = earlier
            warnings.warn(_NO_STEP, DerandWarning, stacklevel=2)
            return
        if not self.models:
            with back_on_device(trainer):
                self._finish(trainer, pl_module, lagrangian)
        if self.models and self._usage is not None and trainer.is_global_zero:
            add_models = partial(self.on_save_checkpoint, trainer, pl_module)
            for path in shipping.saved_checkpoints(trainer):  # written before there were models
                with or_warning(f"The models were not added to {path}; trainer.save_checkpoint writes them"):
                    shipping.rewrite_checkpoint(trainer, path, path not in self._foreign, add_models)
        trainer.strategy.barrier()  # another process may go on to read those

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._evaluate(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._evaluate(trainer, pl_module, "test")

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.models and self._usage is not None:
            with or_warning("The models were not added to the checkpoint"):
                stored.add_models(checkpoint, self.models, self._usage, find_problem(pl_module))

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING or isinstance(pl_module, shipping.Predictor):
            return
        if found := stored.read_models(checkpoint, list(self._strategies), pl_module):
            self.models, self._usage = found
            self._module = pl_module
        elif not self.models:
            warnings.warn(f"The checkpoint {stored.NO_MODELS}", DerandWarning, stacklevel=2)

    def _finish(self, trainer: L.Trainer, module: L.LightningModule, lagrangian: Lagrangian) -> None:
        ensemble, data = outcome_of(lagrangian)
        self._derandomize(ensemble, data)
        self._module = module
        self._usage = usage_of(lagrangian)
        if not (trainer.loggers and trainer.is_global_zero):
            return
        compiled = data.require_compiled("Logging")
        metrics = shipping.figures_in_memory(ensemble, self.models, compiled, splits_of(lagrangian))
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
            if isinstance(logger, MLFlowLogger):
                with or_warning("The models were not stored in MLflow"):
                    shipping.log_artifacts(logger, self.models, compiled.problem)

    def _derandomize(self, ensemble: Ensemble, data: FitData) -> None:
        if self._dtype is not None:
            ensemble = rounding.in_precision(ensemble, self._dtype)
        data = replace(data, rows=data.rows.scored(ensemble.members))
        self.models = pipeline.derandomize(ensemble, data, self._strategies)
        if self._dtype == torch.float32:
            for name, model in self.models.items():
                _report_rounding(name, model, data)

    def _evaluate(self, trainer: L.Trainer, module: L.LightningModule, split: str) -> None:
        if not self.models or self._usage is None:
            return
        with or_warning("The deterministic models were not measured, which takes batches like training's"):
            recorder = Recorder(trainer, module, self._usage)
            for source in evaluation_passes(trainer):
                rows = recorder.batches(source)
                name = split if source.number is None else f"{split}_{source.number}"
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
        self._derandomize(ensemble, data)
        self._module = self._usage = None
        return self.models


def _report_rounding(name: str, model: Deterministic, data: FitData) -> None:
    rows = data.counted_rows or data.rows
    count = rounding.rows_within_rounding(model, rows)
    model.origin = {**model.origin, "within_rounding": count}
    sampled = "sampled " if rows.is_sample else ""
    message = (
        f"{name}: {count:,} of {len(rows):,} {sampled}{data.rows_name} rows lie within float32 rounding of a "
        "boundary, where another batch or device may decide otherwise."
    )
    if count:
        warnings.warn(f"{message} float64 is slower, but avoids that.", DerandWarning, stacklevel=2)
    else:
        rank_zero_info(message)


def _strategy(given: Any) -> Strategy:
    """Hydra hands over the dataclasses in a list as configs."""
    strategy = OmegaConf.to_object(given) if isinstance(given, DictConfig) else given
    if not isinstance(strategy, Strategy):
        raise DerandError(f"{given!r} is not a strategy. Pass one such as dr.VarBin(seed=0).")
    return strategy


def _lagrangian(trainer: Any) -> Lagrangian:
    for callback in trainer.callbacks:
        if isinstance(callback, Lagrangian):
            return callback
    raise DerandError("Derandomize needs an ensemble. Add dr.Lagrangian() to the Trainer's callbacks.")
