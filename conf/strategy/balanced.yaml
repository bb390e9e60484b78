_target_: derand_torch.strategies.balanced.Balanced
seed: ${seed}
clusters: 64
clustering: tree
strict: false  # prefer meeting the constraints on train to the least drift
