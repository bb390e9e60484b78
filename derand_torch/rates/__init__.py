"""Rate expressions, constraints, presets, their text form, and their arithmetic on counts."""
