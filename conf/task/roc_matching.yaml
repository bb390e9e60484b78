_target_: derand_torch.app.tasks.RocMatching
name: roc_matching
slack: 0.01  # between the protected group's TPR and the population's, at each FPR
fprs: [0.1, 0.2, 0.3, 0.4]
fpr_tolerance: 0.002
confidence: null
smoothing: null  # do not fit the noise of small groups; by default only with model=boosted
