# Learning rate and regularisation of a head on a frozen backbone.
space:
  hparams:
    learning_rate: tag(log, interval(5e-4, 5e-2))
    weight_decay: tag(log, interval(1e-4, 1))
    dropout: interval(0, 0.6)
    label_smoothing: interval(0, 0.2)
