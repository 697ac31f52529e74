# A tuned head on a frozen EfficientNet: minutes on a CPU.
#   tpuexp experiment=flowers_probe -m
problem: flowers
model: efficientnet
hparams: linear_probe
