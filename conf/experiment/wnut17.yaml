# WNUT 2017: rare named entities in social media, tagged by DistilBERT. It needs the hub extra.
#   tpuexp experiment=wnut17
problem:
  name: table
  path: wnut17/train.conll
  validation_path: wnut17/dev.conll
  test_path: wnut17/test.conll
  target: tags
  features:
    tokens:
      length: 108  # just over the longest sentence, since padding takes time
model:
  name: hub
  preset: hf://distilbert/distilbert-base-uncased
