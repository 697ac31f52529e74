# flowers at 128 pixels a side: a third of the work, for a first look.
defaults:
  - flowers

image_size: 128
