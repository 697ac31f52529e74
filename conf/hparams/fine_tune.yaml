# The top four blocks of a pretrained backbone train, with light augmentation.
unfreeze: 4
learning_rate: 0.0005
weight_decay: 0.01
batch_size: 32
epochs: 6
warmup: 0.1
dropout: 0.2
label_smoothing: 0.1
augment:
  flip: horizontal
  crop: 0.3
default_search: fine_tune
