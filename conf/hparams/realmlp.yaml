# For RealMLP: four cycles of the learning rate. Sized by the number of examples.
optimizer_options: {beta_2: 0.95}
learning_rate: 0.005
weight_decay: 0.3
schedule: cycles
warmup: 0.0
batch_size: auto
epochs: auto
auto_steps: 1800
patience: auto
dropout: 0.1
