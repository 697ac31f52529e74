# Learning rate and regularisation of TabM. All share one traced step.
space:
  hparams:
    learning_rate: tag(log, interval(1e-3, 3e-2))
    weight_decay: tag(log, interval(1e-2, 1))
    dropout: interval(0, 0.4)
