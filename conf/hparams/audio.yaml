# For spectrograms.
learning_rate: 0.003
weight_decay: 0.05
batch_size: 32
epochs: 30
warmup: 0.1
dropout: 0.1
label_smoothing: 0.1
clip_norm: 1.0
