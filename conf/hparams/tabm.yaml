# For TabM, whose members need little regularisation. Sized by the number of examples.
learning_rate: 0.006
weight_decay: 0.1
weight_averaging: 0.1
batch_size: auto
epochs: auto
auto_steps: 900
patience: auto
dropout: 0.1
