# The cross-entropy on clean images.
name: standard
