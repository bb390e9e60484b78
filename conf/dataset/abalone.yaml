defaults:
  - _common
  - override /task: gmean

name: abalone
