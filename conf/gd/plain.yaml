# Carlini-Wagner on the real logits.
name: plain
