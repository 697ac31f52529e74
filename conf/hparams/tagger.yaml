# For tagging from scratch. The dropout teaches the model to tag words that it does not know.
learning_rate: 0.003
weight_decay: 0.05
batch_size: 32
epochs: 15
dropout: 0.4
clip_norm: 1.0
