# Learning rate and regularisation of RealMLP. All share one traced step.
space:
  hparams:
    learning_rate: tag(log, interval(1e-3, 2e-2))
    weight_decay: tag(log, interval(2e-2, 2))
    dropout: interval(0, 0.4)
