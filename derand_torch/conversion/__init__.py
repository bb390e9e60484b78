"""Fits scikit-learn, LightGBM and XGBoost models, and converts them to our encodings and kernels."""
