# An MLP on the digits, with its shape searched too.
#   tpuexp experiment=digits_mlp -m
problem: digits
model: mlp
search:
  trials: 15
  space:
    model:
      width: choice(64, 256)
    hparams:
      learning_rate: tag(log, interval(1e-3, 3e-2))
      dropout: interval(0, 0.4)
