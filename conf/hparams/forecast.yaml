# For windows of a series, which overlap and so hold less than their number suggests.
learning_rate: 0.001
weight_decay: 0.1
batch_size: 64
epochs: 20
dropout: 0.3
default_search: tabular
