# Minus the asymmetric tropical distance to a learnt point per class.
name: asymmetric
