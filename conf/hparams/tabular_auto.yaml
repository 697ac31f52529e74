# For columns of numbers and categories, with batches and epochs that suit the number of examples.
learning_rate: 0.004
weight_decay: 0.3
batch_size: auto
epochs: auto
dropout: 0.15
default_search: tabular
