# ETTh1: all seven columns, 96 hours ahead, with 12, 4 and 4 months of 30 days for the splits.
#   tpuexp experiment=etth1
problem:
  name: forecast
  path: etth1/ETTh1.csv
  target: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
  horizon: 96
  end: "2018-02-21"
  test_fraction: 0.2
model:
  name: forecaster
  width: 16
  depth: 1
hparams:
  batch_size: 64
  epochs: 6
