name: mlp
hidden: [64]
lr: 0.01
l2: null  # by default 10 / training rows
agile: true
monotone: null  # such as {income:1,debt:-1}, which +strategy=distill keeps to
