# The homology paper's protocol: 50 images, each attacked towards the 9 other classes, at two confidences.
defaults:
  - override /top: linear
  - override /model: wide_cnn
  - override /gd: plain

command: detect
n: 50
kappa: [0, 20]
# Half the test images are clean, so false positives make most of the errors.
false_positive_rate: 0.005
# A pass through this network is dear, so the search on c starts near its end and is short.
gd:
  c: 2.0
  rounds: 3
  steps: 120
  rate: 0.2
  patience: 20
evasion:
  queries: 300
