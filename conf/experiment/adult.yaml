# Census income (UCI Adult), with defaults. RESULT
#   tpuexp experiment=adult
problem:
  name: table
  path: adult/train.csv
  test_path: adult/test.csv
  target: income
