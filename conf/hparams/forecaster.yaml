# For model=forecaster. Windows overlap, so a few passes over them are enough.
learning_rate: 0.003
weight_decay: 1.0
clip_norm: 1.0
batch_size: auto
epochs: auto
auto_steps: 1500
weight_averaging: 0.1
patience: auto
dropout: 0.3
default_search: tabular
