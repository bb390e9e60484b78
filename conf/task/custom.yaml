_target_: derand_torch.app.tasks.Custom
name: custom
constraints: []  # such as ["precision() >= 0.7"]
objective: null  # by default error(), or squared_error() in regression
slack: 0  # loosens every constraint by this much
confidence: null
smoothing: null  # do not fit the noise of small groups; by default only with model=boosted
