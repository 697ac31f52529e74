# California house prices, with defaults. RESULT
#   tpuexp experiment=housing
problem:
  name: table
  path: housing/housing.csv
  target: median_house_value
  test_fraction: 0.2
