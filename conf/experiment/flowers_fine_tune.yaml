# EfficientNet's top four blocks, fine-tuned on flowers.
#   tpuexp experiment=flowers_fine_tune
problem: flowers
model: efficientnet
hparams: fine_tune
