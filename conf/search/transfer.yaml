# Learning rate and regularisation of the top blocks, in as few trials as suit a CPU.
trials: 8
space:
  hparams:
    learning_rate: tag(log, interval(2e-4, 2e-3))
    weight_decay: tag(log, interval(1e-3, 1))
    dropout: interval(0, 0.5)
