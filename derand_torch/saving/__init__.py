"""The folder format, ONNX, and the MLflow model."""
