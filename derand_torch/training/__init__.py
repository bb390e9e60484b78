"""The two callbacks, the Lightning modules, and the torchmetrics metrics."""
