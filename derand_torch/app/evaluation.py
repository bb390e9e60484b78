"""A run's outcome."""

from derand_torch.app.outcome import outcome_of

__all__ = ["outcome_of"]
