# What Hydra's sweeper sees: only the number of a job that the runner has already composed and checked.
defaults:
  - _self_
  - override hydra/launcher: planned
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

number: 0

hydra:
  output_subdir: null
  sweep:
    subdir: .
