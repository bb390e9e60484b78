defaults:
  - _common

name: compas
