defaults:
  - _common

name: law_school
