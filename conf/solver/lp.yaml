name: lp
step_size: 0.5  # the share of the way from the multipliers to the LP's duals
every: null  # steps between snapshots
max_snapshots: null
