_target_: derand_torch.strategies.balanced.Balanced
seed: ${seed}
clusters: 64
clustering: tree
