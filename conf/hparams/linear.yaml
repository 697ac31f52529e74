# For a model with no hidden layer: a higher rate, and no dropout.
learning_rate: 0.01
dropout: 0.0
