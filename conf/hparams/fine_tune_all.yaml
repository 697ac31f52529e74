# The whole pretrained backbone trains. Meant for a GPU or TPU.
defaults:
  - fine_tune

unfreeze: all
learning_rate: 0.0002
batch_size: 128
epochs: 15
schedule: ramp_decay
warmup: 0.25
clip_norm: 1.0
augment:
  rotation: 20
  color: 0.2
