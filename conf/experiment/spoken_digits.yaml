# The Free Spoken Digit Dataset, with defaults.
#   tpuexp experiment=spoken_digits
# On a test split of 20%: accuracy 0.996.
problem:
  name: audio
  path: spoken_digits
  test_fraction: 0.2
