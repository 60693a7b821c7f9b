# Baseline: the margin that denoising takes away.
name: denoised_margin
