# tabular, with the lower rate and longer warm-up that attention needs.
defaults:
  - tabular

learning_rate: 0.001
warmup: 0.1
epochs: 15
dropout: 0.1
clip_norm: 1.0
