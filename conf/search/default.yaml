# Learning rate and regularisation of a network trained from scratch. All share one traced step.
space:
  hparams:
    learning_rate: tag(log, interval(3e-4, 1e-1))
    weight_decay: tag(log, interval(1e-5, 1e-1))
    dropout: interval(0, 0.5)
    label_smoothing: interval(0, 0.2)
