name: proxy_adam
step_size: 0.1  # the learning rate of the multipliers' Adam
every: 10
max_snapshots: null
