"""Candidates that are snapshots of a network, or networks that the user trained."""
