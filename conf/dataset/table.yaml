defaults:
  - _common

name: table
path: null
target: null
positive: null  # the label that counts as positive, or a list of them
drop: []
kind: null  # binary, multiclass or regression
key: null  # an id column to hash in place of the features
types: null  # category, number, date or boolean in place of the guess, as in {zip: category}
missing: []  # further words that mean missing
skip_unlabelled: false  # leave out, and count, rows without a label

# How the file was saved. Each is detected unless it is given.
separator: null
decimal: null
encoding: null
header_row: null  # 0 for no header
sheet: null
day_first: null
