# The same for a GPU or TPU: more trials, some longer, and the whole network too.
defaults:
  - transfer

trials: 20
space:
  hparams:
    unfreeze: choice(top, all)
    learning_rate: tag(log, interval(3e-5, 2e-3))
    epochs: choice(4, 12)
