# The tables are made from the recipes in experiment/. Keys other than tables, out and resume go on to their jobs.
defaults:
  - _self_
