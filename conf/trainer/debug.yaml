# The CPU without XLA, where an error names the op that raised it.
defaults:
  - cpu

xla: false
