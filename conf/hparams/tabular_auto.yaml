# For columns of numbers and categories, with batches and epochs that suit the number of examples.
learning_rate: 0.008
weight_decay: 0.3
weight_averaging: 0.1
batch_size: auto
epochs: auto
auto_steps: 1800
patience: auto
dropout: 0.15
default_search: tabular
