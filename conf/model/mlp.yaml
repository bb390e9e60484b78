name: mlp
hidden: [64]
lr: 0.01
l2: null  # by default 10 / training rows
agile: true
monotone: null  # such as {income:1,debt:-1}, which +strategy=distill keeps to
previous: null  # a saved model to retrain from
max_flips: null  # the share of its decisions that may change, such as 0.01
