# Learning rate, warm-up and regularisation of a Transformer. All share one traced step.
space:
  hparams:
    learning_rate: tag(log, interval(2e-4, 6e-3))
    warmup: interval(0.02, 0.3)
    dropout: interval(0, 0.3)
    label_smoothing: interval(0, 0.2)
