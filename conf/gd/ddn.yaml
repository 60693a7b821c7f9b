# Decoupled direction and norm, the generic baseline.
name: ddn
