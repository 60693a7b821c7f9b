# Projected gradient descent within eps. One step is FGSM.
name: pgd
