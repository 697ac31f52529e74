# The Free Spoken Digit Dataset, with defaults. RESULT
#   tpuexp experiment=spoken_digits
problem:
  name: audio
  path: spoken_digits
  test_fraction: 0.2
