"""Saving, loading, ONNX, the MLflow model, and other libraries' models."""
