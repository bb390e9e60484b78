"""Runs in MLflow: recorded, read back and compared."""
