# The default space, and the optimizer too. Momentum is sampled only where it is not Adam's.
defaults:
  - default

trials: 40
space:
  hparams:
    optimizer: choice(adamw, sgd, rmsprop)
    momentum:
      sweep: interval(0.5, 0.99)
      when: {hparams.optimizer: [sgd, rmsprop]}
