# Banking77 on a frozen sentence encoder. It needs the hub extra.
#   tpuexp experiment=banking77_minilm
problem:
  name: table
  path: banking77/train.csv
  test_path: banking77/test.csv
  target: category
model:
  name: hub
  preset: hf://sentence-transformers/all-MiniLM-L6-v2
