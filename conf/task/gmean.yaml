defaults:
  - override /solver@_global_.solver: frank_wolfe

_target_: derand_torch.app.tasks.MeanOfClasses
name: gmean
metric: gmean  # or hmean, qmean, worst_class
