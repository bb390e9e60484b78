# No training: a mixture of thresholds on a column of scores.
name: thresholds
score: null
by_group: false  # a threshold for each group, so that deciding needs the group
