# Baseline: the image has few black pixels.
name: nonzero_pixels
