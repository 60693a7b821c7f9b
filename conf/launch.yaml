# What Hydra's launchers see: only the number of a job that the runner has already composed and checked.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

job: 0

hydra:
  output_subdir: null
  job:
    name: tropbench
  sweep:
    subdir: .
