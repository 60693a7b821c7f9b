# Two strided convolutions and ReLUs: quick to train robustly.
name: small_cnn
