# Gradient-boosted scores under a constrained head. It estimates the group from the features.
name: boosted
score: null  # a column with your own model's probability of a positive, in place of the boosted one
monotone: null  # such as {income:1,debt:-1}, which +strategy=distill keeps to
previous: null  # a saved model to retrain from
max_flips: null  # the share of its decisions that may change, such as 0.01
