"""A run: its rows, its trainings, and what it found."""
