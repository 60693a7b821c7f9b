# denoising and profile, beside every rule and baseline.
name: all
