seed: 3
out: run
overwrite: false
cache: true
checkpoint_seconds: 30
batch_size: null
tracking:
  experiment: derand
frontier:
  at: null
search:
  lr: null
  step_size: null
trainer:
  max_steps: null
  accelerator: cpu
  devices: 1
solver:
  name: lp
  step_size: 0.5
  every: null
  max_snapshots: null
model:
  name: linear
  lr: 0.15
  l2: null
  agile: true
task:
  _target_: derand_torch.app.tasks.Parity
  name: equalized_odds
  slack: 0.02
  confidence: null
dataset:
  groups:
  - sex
  protected: null
  use_groups: false
  min_group_size: null
  name: table
  path: loans.csv
  target: repaid
  positive: null
  drop: []
  kind: null
  key: null
  separator: null
  decimal: null
  encoding: null
  header_row: null
  sheet: null
  day_first: null
strategy:
  _target_: derand_torch.strategies.varbin.VarBin
  seed: 3
  clusters: 64
  clustering: projection
  seeds: 1
  keep: 0.25
