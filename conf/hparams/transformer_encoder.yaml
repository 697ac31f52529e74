# A small Transformer that classifies or regresses, and has no decoder.
defaults:
  - transformer_tiny

model_shape: {width: 64, depth: 2, heads: 4}
learning_rate: 0.001
batch_size: 32
epochs: 15
dropout: 0.1
label_smoothing: 0.0
