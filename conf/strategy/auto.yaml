_target_: derand_torch.strategies.auto.Auto
seed: ${seed}
tolerance: 0.001  # objectives this close to the stochastic model's count as equal
