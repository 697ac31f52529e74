# A Transformer of 4 layers, 256 wide. Meant for a GPU or TPU.
defaults:
  - transformer_tiny

model_shape: {width: 256, depth: 4, heads: 4}
learning_rate: 0.001
batch_size: 128
epochs: 30
dropout: 0.1
