"""A model for other runtimes: graphs, and the MLflow model. Logged models import `mlflow_model` by name."""
