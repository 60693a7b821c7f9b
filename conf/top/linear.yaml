# The usual dense layer.
name: linear
