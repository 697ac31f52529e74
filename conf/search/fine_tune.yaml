# Learning rate and regularisation for blocks that are already trained.
space:
  hparams:
    learning_rate: tag(log, interval(3e-5, 2e-3))
    weight_decay: tag(log, interval(1e-4, 1e-1))
    dropout: interval(0, 0.5)
