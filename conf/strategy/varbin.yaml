_target_: derand_torch.strategies.varbin.VarBin
seed: ${seed}
clusters: 64
clustering: projection
seeds: 1
keep: 0.25
strict: ${oc.select:protocol.strict,true}  # draw again until the model itself meets the constraints on train
