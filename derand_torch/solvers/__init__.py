"""Multiplier updates, shrinking and Frank-Wolfe: from snapshots to an ensemble."""
