"""Hashes, clusters and member selection on tensors. Everything a saved model runs is here."""
