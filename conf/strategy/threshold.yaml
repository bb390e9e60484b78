_target_: derand_torch.strategies.threshold.Threshold
