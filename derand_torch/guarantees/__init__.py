"""Bounds, the certificate and the subgroup audit."""
