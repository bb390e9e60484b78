"""The deterministic models inside a Lightning checkpoint, as tensors and plain values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import ZipFile, is_zipfile

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError, nearest
from derand_torch.fitting.networks.locating import Usage
from derand_torch.fitting.networks.module_calls import same_values
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.network_bank import SharedBank
from derand_torch.kernels.plain import uncompiled_name
from derand_torch.rates.problem import Problem, from_json, to_json
from derand_torch.saving.model import Model
from derand_torch.saving.tree import Names, flatten, memory_of, unflatten

NO_MODELS = (
    "holds no deterministic models, which need the training rows. Only the best and the last checkpoint "
    "get them when fit ends. Call fit(module, loader, ckpt_path=...) to get them from this one."
)

_KEY = "derand_torch.models"
_BORROWED = "module/"  # before the name of a tensor that the checkpoint's own weights hold

Checkpoint = dict[str, Any]
Models = Mapping[str, Deterministic]


def add_models(checkpoint: Checkpoint, models: Models, usage: Usage, problem: Problem) -> None:
    weights = _weights(checkpoint)
    borrowed: Names = {
        memory_of(tensor): name
        for name, tensor in _frozen(models)
        if name in weights and same_values(weights[name], tensor)
    }
    tensors: dict[str, Tensor] = {}
    content = {name: [model, model.origin] for name, model in models.items()}
    stored = {"usage": asdict(usage), "problem": to_json(problem), "borrowed": sorted(set(borrowed.values()))}
    stored |= {"content": flatten(content, tensors, stored=borrowed), "tensors": tensors}
    checkpoint.setdefault(_KEY, {})[",".join(models)] = stored  # a Trainer may have several callbacks


def read_models(
    checkpoint: Checkpoint, names: list[str], module: nn.Module | None
) -> tuple[dict[str, Deterministic], Usage] | None:
    """Those of the callback with these strategies' `names`, or else of the first one."""
    if not (everyones := checkpoint.get(_KEY)):
        return None
    stored = everyones.get(",".join(names), next(iter(everyones.values())))
    return _models(checkpoint, stored, stored["content"], module), Usage(**stored["usage"])


def is_checkpoint(path: Path) -> bool:
    """Under any other name, it is known by torch's kind of archive."""
    if not is_zipfile(path):
        return path.is_file() and path.suffix == ".ckpt"
    with ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def load_model(path: Path, network: nn.Module | None, strategy: str | None) -> Model:
    """The model of this `strategy`, by default the last one's."""
    checkpoint = _read(path)
    if not (isinstance(checkpoint, dict) and checkpoint.get(_KEY)):
        raise DerandError(f"{path} {NO_MODELS}")
    owners = {name: stored for stored in checkpoint[_KEY].values() for name in stored["content"]}
    name = list(owners)[-1] if strategy is None else strategy
    if name not in owners:
        raise DerandError(f"{path} has no model {name!r}. {nearest(name, owners)}")
    stored = owners[name]
    module = _models(checkpoint, stored, [name], network)[name]
    return Model(module, problem=from_json(stored["problem"]) if "problem" in stored else None, strategy=name)


class _Ignored:
    """Takes the place of any class that a checkpoint names, such as a hyperparameter's, so that none runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _new_dict(*args: Any) -> dict[Any, Any]:
    """torch puts entries only into real dicts, and a Hydra config has a defaultdict of them."""
    return {}


def _read(path: Path) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [
            (_new_dict if name == "collections.defaultdict" else _Ignored, name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (UnpicklingError, ValueError, RuntimeError, EOFError, OSError) as error:
        raise DerandError(
            f"{path} is damaged, or cannot be read without running its code. If you trust it, call "
            "trainer.test(module, ckpt_path=..., weights_only=False), and take the models of its Derandomize."
        ) from error


def _models(
    checkpoint: Checkpoint, stored: Mapping[str, Any], names: Iterable[str], module: nn.Module | None
) -> dict[str, Deterministic]:
    weights = _weights(checkpoint)
    borrowed = {name: weights[name].to("cpu", copy=True) for name in stored["borrowed"]}
    borrowed = {name: each.float() if each.is_floating_point() else each for name, each in borrowed.items()}
    models = {}
    for name in names:
        models[name], origin = unflatten(stored["content"][name], stored["tensors"] | borrowed, module)
        models[name].origin = origin
    return models


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {_BORROWED + uncompiled_name(name): value for name, value in checkpoint["state_dict"].items()}


def _frozen(models: Models) -> Iterator[tuple[str, Tensor]]:
    for model in models.values():
        if isinstance(bank := model.members.bank, SharedBank):
            for name, tensor in bank.frozen_tensors().items():
                yield _BORROWED + uncompiled_name(f"{bank.path}.{name}".lstrip(".")), tensor
