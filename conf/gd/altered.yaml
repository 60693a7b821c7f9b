# Carlini-Wagner on the thresholded tropical distance.
name: altered
