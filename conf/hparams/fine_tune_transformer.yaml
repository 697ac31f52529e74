# The top two blocks of a pretrained Transformer train, at a rate that does not undo them.
unfreeze: 2
learning_rate: 0.0002
weight_decay: 0.01
clip_norm: 1.0
batch_size: 32
epochs: 4
warmup: 0.1
dropout: 0.1
default_search: fine_tune
