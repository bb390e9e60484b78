"""A new model that changes few of the previous one's decisions."""
