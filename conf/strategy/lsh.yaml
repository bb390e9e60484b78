_target_: derand_torch.strategies.lsh.LSH
seed: ${seed}
clusters: 1024
clustering: hyperplanes
seeds: 1
keep: 0.25
strict: ${oc.select:protocol.strict,true}  # draw again until the model itself meets the constraints on train
