# One value throughout.
name: constant
