# California house prices, with defaults.
#   tpuexp experiment=housing
# On a test split of 20%: R² 0.838.
problem:
  name: table
  path: housing/housing.csv
  target: median_house_value
  test_fraction: 0.2
