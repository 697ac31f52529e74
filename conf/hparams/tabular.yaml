# For columns of numbers and categories, with the same batches and epochs for any table.
learning_rate: 0.002
weight_decay: 0.5
batch_size: 128
epochs: 20
dropout: 0.15
default_search: tabular
