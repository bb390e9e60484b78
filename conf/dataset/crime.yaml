defaults:
  - _common

name: crime
