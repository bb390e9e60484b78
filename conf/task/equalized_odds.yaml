_target_: derand_torch.app.tasks.Parity
name: equalized_odds
slack: 0.02  # the largest gap between any two groups
objective: null  # by default error(); for a rare label, 0.5*fnr()+0.5*fpr()
min_group: 0  # leave groups with fewer training rows out of constraints and verdicts
blank_is_group: true  # if false, rows without a group count for the objective alone
confidence: null  # such as 0.9: tighten the constraints so that they hold on new data
smoothing: null  # do not fit the noise of small groups; by default only with model=boosted
