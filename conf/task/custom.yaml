_target_: derand_torch.app.tasks.Custom
name: custom
constraints: []  # such as ["precision() >= 0.7"]
objective: null  # by default error(), or squared_error() in regression
slack: 0  # loosens every constraint by this much
min_group: 0  # leave groups with fewer training rows out of constraints and verdicts
blank_is_group: true  # if false, rows without a group count for the objective alone
confidence: null
smoothing: null  # do not fit the noise of small groups; by default only with model=boosted
