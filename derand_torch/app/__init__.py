"""The Hydra application, the commands, tracking and the report."""
