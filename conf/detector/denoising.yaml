# What a denoiser takes off an attack lines up with the gradient. The default for scoring images.
name: denoising
