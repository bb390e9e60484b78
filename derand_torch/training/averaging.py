"""Finds the running average of the weights, which snapshots are then taken of."""

import lightning as L
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn


def averaged_module(trainer: L.Trainer) -> nn.Module | None:
    """None until a callback has begun to average. Neither shows its average in public before the end."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging):
            average = callback._average_model
            if average is not None and average.n_averaged:
                return average.module
        elif isinstance(callback, StochasticWeightAveraging) and callback.n_averaged:
            module = callback._average_model
            assert module is not None
            for unused, live in zip(module.buffers(), trainer.lightning_module.buffers(), strict=True):
                unused.copy_(live)  # it averages only the parameters
            return module
    return None
