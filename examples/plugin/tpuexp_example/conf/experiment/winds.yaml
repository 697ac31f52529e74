# Every entry of the example plugin at once.
problem: winds
model: gated
hparams: brisk
trainer: one_thread
