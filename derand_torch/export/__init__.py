"""A model for other runtimes: LightGBM, SQL, ONNX, torch.export and MLflow.

Logged MLflow models import `mlflow_model` by name.
"""
