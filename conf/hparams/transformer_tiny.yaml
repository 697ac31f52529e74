# A Transformer of 2 layers, 128 wide: minutes on a CPU.
model_shape: {width: 128, depth: 2, heads: 4}
learning_rate: 0.002
weight_decay: 0.01
batch_size: 64
epochs: 10
warmup: 0.05
dropout: 0.05
label_smoothing: 0.1
clip_norm: 1.0
