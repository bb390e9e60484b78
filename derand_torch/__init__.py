"""derand_torch."""
