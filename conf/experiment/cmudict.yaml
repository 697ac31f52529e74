# Letters to phonemes (CMUdict), by a Transformer.
#   tpuexp experiment=cmudict
# On test.tsv: 0.645 of whole words right.
problem:
  name: table
  path: cmudict/train.tsv
  test_path: cmudict/test.tsv
  target: phonemes
  validation_fraction: 0.025  # decoding it after each epoch takes time
model: transformer
hparams: transformer_tiny
