"""Logged MLflow models import `Served` from here, out of the installed package."""

from derand_torch.saving.mlflow_model import Served

__all__ = ["Served"]
