_target_: derand_torch.app.tasks.HistogramMatching
name: histogram_matching
slack: 0.01  # between the protected group's share of each bin and the population's
bins: 10
confidence: null
