_target_: derand_torch.strategies.varbin.VarBin
seed: ${seed}
clusters: 64
clustering: projection
seeds: 1
keep: 0.25
