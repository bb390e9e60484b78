# One forest or one linear model, with one cut. For two classes, and not for model=mlp.
_target_: derand_torch.distillation.distill.Distill
tolerance: 0.001  # a cut alone is kept if its objective is this close to the stochastic model's
