defaults:
  - _common
  - override /task@_global_.task: gmean

name: abalone
