# Shrinks every few steps.
name: decay
