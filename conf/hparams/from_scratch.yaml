# A convolutional network from random weights.
learning_rate: 0.01
weight_decay: 0.01
batch_size: 64
epochs: 15
warmup: 0.1
label_smoothing: 0.1
