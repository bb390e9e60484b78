defaults:
  - _common

name: adult
