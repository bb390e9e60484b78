_target_: derand_torch.strategies.draw.Draw
seed: ${seed}
