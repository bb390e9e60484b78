# No training: a mixture of thresholds on a column of scores.
name: thresholds
score: null
by_group: false  # a threshold for each group, so that deciding needs the group
monotone: null  # such as {income:1,debt:-1}, which +strategy=distill keeps to
previous: null  # a saved model to retrain from
max_flips: null  # the share of its decisions that may change, such as 0.01
