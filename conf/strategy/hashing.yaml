_target_: derand_torch.strategies.hashing.Hashing
seed: ${seed}
clusters: null  # by default every distinct row, or key, is its own
clustering: projection
seeds: 1  # above 1, choose among this many hashes on the validation rows
keep: 0.25  # the least share of those to pick from
strict: ${oc.select:protocol.strict,true}  # draw again until the model itself meets the constraints on train
