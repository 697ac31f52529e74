# For text or sequences whose embeddings are learned from scratch.
learning_rate: 0.003
weight_decay: 0.05
batch_size: 32
epochs: 10
dropout: 0.2
clip_norm: 1.0
