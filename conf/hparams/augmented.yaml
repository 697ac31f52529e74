# from_scratch for photos: longer, with flips, crops, colour changes, mixup and cutmix.
defaults:
  - from_scratch

epochs: 60
augment:
  flip: horizontal
  crop: 0.5
  rotation: 15
  color: 0.2
  mixup: 0.2
  cutmix: 1.0
