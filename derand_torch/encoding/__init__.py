"""Typed columns become tensors."""
