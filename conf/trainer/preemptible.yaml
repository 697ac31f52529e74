# auto, with a checkpoint every 10 seconds: for machines that vanish without warning.
defaults:
  - auto

checkpoint_seconds: 10
