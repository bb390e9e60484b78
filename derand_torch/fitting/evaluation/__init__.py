"""What a fit is judged by: its figures on each split, the unconstrained model, and warnings."""
