# Banking77: which of 77 intents a customer's question has.
#   tpuexp experiment=banking77
problem:
  name: table
  path: banking77/train.csv
  test_path: banking77/test.csv
  target: category
