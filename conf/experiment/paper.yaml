# @package _global_
# The protocol of Cotter, Narasimhan and Gupta, for roc_matching and histogram_matching.
defaults:
  - override /solver: proxy_adam

trainer:
  max_steps: 5000
solver:
  every: 10
protocol:
  strict: false  # the strategies' default: the paper measures one blind draw
model:
  agile: false
search:
  lr: [0.001, 0.01, 0.1, 1.0]
  step_size: [0.001, 0.01, 0.1, 1.0]
