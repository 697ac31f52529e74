# A Transformer of 6 layers, 512 wide, the size of the original. Meant for a GPU or TPU.
defaults:
  - transformer_small

model_shape: {width: 512, depth: 6, heads: 8}
learning_rate: 0.0005
batch_size: 256
