# A head on the frozen backbone first, then the top four blocks too; scored with test-time flips.
unfreeze: top
learning_rate: 0.0005
weight_decay: 0.01
batch_size: 32
epochs: 4
warmup: 0.1
dropout: 0.2
label_smoothing: 0.1
augment:
  flip: horizontal
test_flips: horizontal
stages:
  # It sets every key that the default spaces search, so that all trials share it.
  probe:
    unfreeze: 0
    learning_rate: 0.005
    weight_decay: 0.01
    epochs: 15
    dropout: 0.2
    augment: null
    test_flips: none
default_search: transfer
accelerator_search: transfer_all
