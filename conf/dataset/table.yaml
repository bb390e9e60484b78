defaults:
  - _common

name: table
path: null
target: null
positive: null  # the label that counts as positive
drop: []
kind: null  # binary, multiclass or regression
key: null  # an id column to hash in place of the features

# How the file was saved. Each is detected unless it is given.
separator: null
decimal: null
encoding: null
header_row: null
sheet: null
day_first: null
