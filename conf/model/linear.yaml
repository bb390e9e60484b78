name: linear
lr: 0.15
l2: null  # by default 1 / training rows
agile: true  # Adam with a short memory and a decaying rate; false is plain Adam
monotone: null  # such as {income:1,debt:-1}, which +strategy=distill keeps to
previous: null  # a saved model to retrain from
max_flips: null  # the share of its decisions that may change, such as 0.01
