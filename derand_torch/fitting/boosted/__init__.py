"""Candidates that are linear heads on boosted probabilities of each label and group."""
