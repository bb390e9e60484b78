defaults:
  - _common

name: wiki_toxicity
