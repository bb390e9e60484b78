name: proxy
step_size: 1.0  # the multipliers' learning rate
every: 10
max_snapshots: null
