"""The deterministic models in the user's Trainer: its loggers, checkpoints, evaluations and `predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.plugins import HalfPrecision, TorchCheckpointIO
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.fitting.networks.locating import Usage, form_of
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.problem import Problem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Batch, Rows, count_members, count_model
from derand_torch.training.metrics import ObjectiveAndViolation
from derand_torch.training.passes import is_datamodules
from derand_torch.training.recording import Recorder

Models = Mapping[str, Deterministic]


def figures_in_memory(
    ensemble: Ensemble, models: Models, compiled: CompiledProblem, splits: Mapping[str, Rows]
) -> dict[str, float]:
    """Named as the application names them, such as `varbin/train/objective`."""
    metrics: dict[str, float] = {}
    for split, rows in splits.items():
        tables = {"stochastic": ensemble.expected(count_members(ensemble.members, compiled, rows))}
        tables |= {name: count_model(model, compiled, rows) for name, model in models.items()}
        for name, table in tables.items():
            figures = compiled.figures(compiled.terms(table))
            metrics |= _named(name, split, figures.objective, figures.violation)
    return metrics


def figures_of_batches(
    models: Models, problem: Problem, batches: Iterable[Batch], split: str
) -> dict[str, float]:
    """Over all processes' batches. A costly network that several models share sees each row once."""
    metrics = {name: ObjectiveAndViolation(problem) for name in models}
    for inputs, labels in batches:
        if labels.group_probabilities is not None:  # a metric would count the likeliest groups
            return {}
        for name, model in models.items():
            inputs = model.to(labels.y.device).members.scored(inputs)
            decisions = model.decisions(inputs, labels.key)
            output = model.members.output
            scores = output.indicators(decisions) if output.kind == "multiclass" else decisions
            metrics[name].update(scores, labels.y, labels.as_columns())
    named = (_named(name, split, *metric.compute().tolist()) for name, metric in metrics.items())
    return {key: value for own in named for key, value in own.items()}


def log_artifacts(logger: MLFlowLogger, models: Models, problem: Problem) -> None:
    """Each as `models/NAME`, which `dr.load` opens."""
    from derand_torch.saving.save_load import save

    for name, model in models.items():
        with TemporaryDirectory() as scratch:
            save(model, Path(scratch, name), problem=problem, strategy=name)
            logger.experiment.log_artifacts(logger.run_id, scratch, "models")


def saved_checkpoints(trainer: L.Trainer) -> set[str]:
    """The paths of the best and the last."""
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    return {path for each in savers for path in (each.best_model_path, each.last_model_path) if path}


def rewrite_checkpoint(trainer: L.Trainer, path: str, is_trusted: bool, edit: Callable[[Any], None]) -> None:
    """Only one that `is_trusted` may hold objects, such as a Path among its hyperparameters."""
    io = trainer.strategy.checkpoint_io
    if isinstance(io, TorchCheckpointIO) and not Path(path).is_symlink():
        with suppress(FileNotFoundError):  # the user has moved it
            edit(checkpoint := io.load_checkpoint(path, weights_only=not is_trusted))
            io.save_checkpoint(checkpoint, path)


class Predictor(L.LightningModule):
    """Gives a deterministic model's decisions to `trainer.predict`.

    A batch that is laid out like those of training is read as `training_step` reads it. Any other holds
    the model's arguments: a tensor, a list of them, or a dict.
    """

    def __init__(self, model: Deterministic, trained: L.LightningModule | None, usage: Usage | None) -> None:
        super().__init__()
        self.model = model
        self.trained = trained
        self.usage = usage

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        raise DerandError(
            "A predictor already holds its model, so call predict() without ckpt_path. For a checkpoint's "
            "model, call dr.load(path, network=...), or test(module, loader, ckpt_path=...) first."
        )

    def on_predict_start(self) -> None:
        """The Trainer would round every batch to its own precision, and the hash reads every bit."""
        trainer = self.trainer
        plugin = trainer.precision_plugin
        if isinstance(plugin, HalfPrecision):
            rounded = partial(type(plugin).convert_input, plugin)
            # This stays behind if predicting fails, so it must not outlast its use.
            vars(plugin)["convert_input"] = lambda x: x if trainer.lightning_module is self else rounded(x)

    def on_predict_end(self) -> None:
        vars(self.trainer.precision_plugin).pop("convert_input", None)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if self.trained is not None and self.usage is not None and form_of(batch) == self.usage.batch:
            for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
                if not is_datamodules(self.trainer, hook):  # Lightning has called ours in its place
                    batch = getattr(self.trained, hook)(batch, dataloader_idx)
            inputs, labels = Recorder(self.trainer, self.trained, self.usage).record(batch_idx, batch)
            with _default_float32():
                return self.model.decisions(inputs, labels.key)
        with _default_float32():
            if isinstance(batch, Mapping):
                return self.model(**batch)
            return self.model(*batch) if isinstance(batch, tuple | list) else self.model(batch)


@contextmanager
def _default_float32() -> Iterator[None]:
    """A Trainer's precision also sets the type of every new tensor."""
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)


def _named(method: str, split: str, objective: float, violation: float) -> dict[str, float]:
    return {f"{method}/{split}/objective": objective, f"{method}/{split}/violation": violation}
