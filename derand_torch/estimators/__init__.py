"""scikit-learn's and other libraries' models."""
