# Learning rate and regularisation for tables and series. All share one traced step.
space:
  hparams:
    learning_rate: tag(log, interval(2e-4, 2e-2))
    weight_decay: tag(log, interval(1e-3, 1))
    dropout: interval(0, 0.5)
