"""The deterministic models inside a Lightning checkpoint, as tensors and plain values."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from derand_torch.fitting.networks.locating import Usage
from derand_torch.fitting.networks.module_calls import same_values
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.network_bank import SharedBank
from derand_torch.kernels.plain import uncompiled_name
from derand_torch.saving.tree import Names, flatten, memory_of, unflatten

_KEY = "derand_torch.models"
_BORROWED = "module/"  # before the name of a tensor that the checkpoint's own weights hold

Checkpoint = dict[str, Any]
Models = Mapping[str, Deterministic]


def add_models(checkpoint: Checkpoint, models: Models, usage: Usage) -> None:
    weights = _weights(checkpoint)
    borrowed: Names = {
        memory_of(tensor): name
        for name, tensor in _frozen(models)
        if name in weights and same_values(weights[name], tensor)
    }
    tensors: dict[str, Tensor] = {}
    content = {name: [model, model.origin] for name, model in models.items()}
    stored = {"usage": asdict(usage), "borrowed": sorted(set(borrowed.values()))}
    stored |= {"content": flatten(content, tensors, stored=borrowed), "tensors": tensors}
    checkpoint.setdefault(_KEY, {})[",".join(models)] = stored  # a Trainer may have several callbacks


def read_models(
    checkpoint: Checkpoint, names: list[str], module: L.LightningModule
) -> tuple[dict[str, Deterministic], Usage] | None:
    """Those of the callback with these strategies' `names`, or else of the first one."""
    if not (everyones := checkpoint.get(_KEY)):
        return None
    stored = everyones.get(",".join(names), next(iter(everyones.values())))
    weights = _weights(checkpoint)
    borrowed = {name: weights[name].to("cpu", copy=True) for name in stored["borrowed"]}
    borrowed = {name: each.float() if each.is_floating_point() else each for name, each in borrowed.items()}
    models = {}
    for name, (model, origin) in unflatten(stored["content"], stored["tensors"] | borrowed, module).items():
        model.origin = origin
        models[name] = model
    return models, Usage(**stored["usage"])


def add_to_saved(trainer: L.Trainer, models: Models, usage: Usage) -> None:
    """The best and the last checkpoint were written before there were models, so they get them now."""
    io = trainer.strategy.checkpoint_io
    if not (trainer.is_global_zero and isinstance(io, TorchCheckpointIO)):
        return
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    for path in {path for each in savers for path in (each.best_model_path, each.last_model_path)}:
        if not path or Path(path).is_symlink():
            continue
        try:
            checkpoint = io.load_checkpoint(path, weights_only=True)
        except (FileNotFoundError, UnpicklingError):
            continue  # moved away, or with objects that only its owner should unpickle
        add_models(checkpoint, models, usage)
        io.save_checkpoint(checkpoint, path)


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {_BORROWED + uncompiled_name(name): value for name, value in checkpoint["state_dict"].items()}


def _frozen(models: Models) -> Iterator[tuple[str, Tensor]]:
    for model in models.values():
        if isinstance(bank := model.members.bank, SharedBank):
            for name, tensor in bank.frozen_tensors().items():
                yield _BORROWED + uncompiled_name(f"{bank.path}.{name}".lstrip(".")), tensor
