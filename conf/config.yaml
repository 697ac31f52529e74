# Later entries win. `auto` hparams and search follow the model, and the model follows the data.
defaults:
  - schemas
  - problem: digits
  - model: auto
  - hparams: auto
  - trainer: auto
  - search: auto
  - _self_
  - experiment: null
  - override hydra/sweeper: tpuexp
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
tags: []
trackers: []
out: null

# tpuexp keeps its own run folders, so Hydra writes nothing.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
