# Only the head trains, on a frozen backbone whose output is computed once. No augmentation.
unfreeze: 0
learning_rate: 0.005
weight_decay: 0.01
batch_size: 64
epochs: 20
dropout: 0.2
label_smoothing: 0.05
# For blocks that are unfrozen all the same, which the head's rate would ruin.
max_backbone_rate: 0.0002
layer_decay: 0.8
default_search: linear_probe
