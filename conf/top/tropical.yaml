# Minus the tropical distance to a learnt point per class.
name: tropical
