"""The folder format, and the fitted model that it holds."""
