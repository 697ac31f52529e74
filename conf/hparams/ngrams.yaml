# For texts that are read as hashed n-grams, which overfit soon and need much dropout.
learning_rate: 0.003
weight_decay: 0.05
batch_size: 64
epochs: 15
dropout: 0.5
label_smoothing: 0.05
