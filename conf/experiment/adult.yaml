# Census income (UCI Adult), with defaults.
#   tpuexp experiment=adult
# On test.csv: accuracy 0.868, AUC 0.923.
problem:
  name: table
  path: adult/train.csv
  test_path: adult/test.csv
  target: income
