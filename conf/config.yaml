# A group's choice can set the default of a group above it: abalone picks gmean, which picks frank_wolfe.
defaults:
  - _self_
  - solver: lp
  - model: linear
  - task: equalized_odds
  - dataset: adult
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

seed: 0  # for the split, training and the hash
out: null  # the run's folder; by default a new one under outputs/
overwrite: false  # replace an earlier run in `out`
fail_on: []  # exit with 3 after writing a run that is any of: unmet, fails, unproven
cache: true  # reuse a finished training with the same data and settings
checkpoint_seconds: 30  # the same command resumes a killed run from its last checkpoint
batch_size: null  # by default all rows, or 1,024 beyond 50,000 training rows
tracking:
  experiment: derand
frontier:
  at: null  # save the models at this slack, from the snapshots trained at task.slack
search:  # values to choose among on the validation rows
  lr: null
  step_size: null
trainer:  # any argument of Lightning's Trainer
  max_steps: null  # by default from the solver and the number of constraints
  accelerator: cpu
  devices: 1

hydra:
  run:
    dir: outputs
  sweep:
    dir: outputs/sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
  output_subdir: null
  job:
    name: derand
    chdir: false
  help:
    app_name: derand train
