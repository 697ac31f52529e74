# EfficientNetV2-S: more accurate than B0, and several times the work.
defaults:
  - efficientnet

variant: v2s
