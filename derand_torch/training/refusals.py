"""What the callbacks cannot work with, and say so before training begins."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy

import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from derand_torch.errors import DerandError
from derand_torch.fitting.pipeline import check_model
from derand_torch.kernels.linear_bank import Zero
from derand_torch.kernels.members import Members
from derand_torch.solvers.base import constants
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.strategies.base import FitData, Strategy


def check_trainer(trainer: L.Trainer) -> None:
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
        raise DerandError(
            f"{type(trainer.strategy).__name__} shards the weights, but snapshots need them whole. "
            "Use Trainer(strategy='ddp')."
        )
    if hasattr(trainer.strategy.launcher, "update_main_process_results"):  # only spawn and fork have it
        raise DerandError(
            "Spawned and forked processes cannot hand their models back. In a notebook use "
            "Trainer(devices=1), and in a script Trainer(strategy='ddp')."
        )


def check_module(module: L.LightningModule) -> None:
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise DerandError(
            "A training_step that takes dataloader_iter fetches its own rows, which then cannot be counted. "
            "Write it as training_step(self, batch, batch_idx)."
        )


def rehearse(strategies: Mapping[str, Strategy], data: FitData) -> None:
    """Try the user's own strategies on a mixture of constants, to see what kind of model they return."""
    own = {name: strategy for name, strategy in strategies.items() if _is_users(strategy)}
    if not own:
        return
    compiled = data.require_compiled("Training")
    offsets, terms = constants(compiled, data.rows.labels)
    source = torch.zeros(len(offsets), dtype=torch.long)
    members = Members.of([Zero(compiled.output.width)], compiled.output, data.rows.widest(), source, offsets)
    ensemble = Ensemble.of(Pool.of(members, terms), torch.ones(len(terms), dtype=torch.float64))
    for name, strategy in own.items():
        models = []
        # It may well need more of an ensemble than constants have.
        with suppress(Exception), warnings.catch_warnings(action="ignore"), isolate_rng():
            models.append(deepcopy(strategy).fit(ensemble, data))
        for model in models:
            check_model(name, model)


def _is_users(strategy: Strategy) -> bool:
    return not strategy.fit.__module__.startswith("derand_torch.")
